#include "osd/queue.h"

#include "spdk/stdinc.h"
#include "spdk/likely.h"
#include "spdk/util.h"

#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "osd/link.h"
#include "osd/route.h"
#include "util/clock.h"

#define TICK_MS 100
#define GREETING_LIMIT_MS 10000
#define FIRST_RETRY_MS 50
#define LAST_RETRY_MS 3200
#define IDLE_LIMIT_MS 60000
/* An OSD drops some requests without a word. Starting afresh makes work for a slow one, so this doubles each time. */
#define STALL_LIMIT_MS 30000
#define MAX_STALL_DOUBLINGS 5
#define PROBE_PERIOD_MS 1000
#define PROBE_CANDIDATES 64
/* The rest of the descriptors are for hosts and librbd. */
#define DESCRIPTOR_SHARE 4
#define RESEND_RESERVE_SHARE 8

/* A sender's dealings with one OSD. */
struct peer {
    struct osd_link link;
    struct osd_sender *sender;
    uint32_t osd, retry_ms;
    uint64_t used_ms, next_attempt_ms;
    bool due, counted_as_refusing;
    uint32_t events; /* from epoll, and not yet served */
    LIST_ENTRY(peer) open_entry, stirred_entry;
    SLIST_ENTRY(peer) due_entry;
};

/* A request whose only purpose is to make an OSD send us its map. */
struct probe {
    struct osd_request request;
    struct object_set objects;
    bool in_flight;
    uint64_t next_ms;
};

struct osd_sender {
    struct osd_queue *queue;
    struct msgr_identity identity;
    unsigned references;
    const struct ceph_map *map;
    bool map_is_new, resends_due;
    uint32_t peer_count;
    struct peer **peers; /* by OSD number, made on demand */
    LIST_HEAD(, peer) open;
    struct osd_request_list stranded; /* writes of unknown fate, waiting for a connection */
    struct probe probe;
    LIST_ENTRY(osd_sender) entry;
};

struct osd_queue {
    pthread_t owner;
    void (*wake)(struct osd_queue *queue);
    bool woken, ticking, used, timer_expired;
    int timer_fd;
    unsigned connection_limit;
    uint64_t last_tid;
    LIST_HEAD(, osd_sender) senders;
    SLIST_HEAD(, peer) due;       /* those with something to send */
    LIST_HEAD(, peer) stirred;    /* those with events */
    struct osd_request_list lent; /* finished, but the kernel may still read their data */
    struct osd_workspace workspace;
};

static atomic_uint g_connections, g_refusing_peers;
static struct reason_counts g_events;

static void assert_owner(const struct osd_queue *queue)
{
    assert(pthread_equal(queue->owner, pthread_self()));
}

void osd_count_event(uint32_t osd, enum reason reason)
{
    char name[16];

    snprintf(name, sizeof(name), "osd.%u", osd);
    reason_count(&g_events, reason, name);
}

static void wake(struct osd_queue *queue)
{
    if (!queue->woken) {
        queue->woken = true;
        queue->wake(queue);
    }
}

static void set_timer(struct osd_queue *queue, unsigned period_ms)
{
    struct timespec period = {period_ms / 1000, period_ms % 1000 * 1000000};

    timerfd_settime(queue->timer_fd, 0, &(struct itimerspec){period, period}, NULL);
    queue->ticking = period_ms == TICK_MS;
}

static void give_back(struct osd_sender *sender, struct osd_request *request, enum reason reason)
{
    request->unanswered = reason;
    TAILQ_INSERT_TAIL(&sender->queue->workspace.answered, request, entry);
}

static void note_refusal(struct peer *peer, bool refusing)
{
    if (refusing != peer->counted_as_refusing)
        g_refusing_peers += refusing ? 1 : -1;
    peer->counted_as_refusing = refusing;
}

static uint32_t take_events(struct peer *peer)
{
    uint32_t events = peer->events;

    if (events)
        LIST_REMOVE(peer, stirred_entry);
    peer->events = 0;
    return events;
}

/* The only way in which a request that was sent leaves a connection unanswered, so it is never on two. */
static void disconnect(struct peer *peer, enum reason reason)
{
    struct osd_request_list orphans = TAILQ_HEAD_INITIALIZER(orphans);
    struct osd_request *request, *next;

    osd_count_event(peer->osd, reason);
    if (peer->link.connection.state == CONNECTION_GREETING) {
        peer->retry_ms = peer->retry_ms ? spdk_min(2 * peer->retry_ms, LAST_RETRY_MS) : FIRST_RETRY_MS;
        peer->next_attempt_ms = coarse_now_ms() + peer->retry_ms;
        note_refusal(peer, reason == REASON_HANDSHAKE_REFUSED);
    }
    osd_link_close(&peer->link, &orphans);
    take_events(peer);
    LIST_REMOVE(peer, open_entry);
    g_connections--;
    TAILQ_FOREACH_SAFE (request, &orphans, entry, next) {
        if (request->call.access == OSD_WRITES && request->exposed.epoch)
            TAILQ_INSERT_TAIL(&peer->sender->stranded, request, entry);
        else
            give_back(peer->sender, request, REASON_CONNECTION_LOST);
    }
    wake(peer->sender->queue);
}

static void send_now(struct peer *peer)
{
    enum reason trouble = msgr_send(&peer->link.connection);

    if (spdk_unlikely(trouble))
        disconnect(peer, trouble);
}

static void connect_peer(struct peer *peer, bool for_resend)
{
    struct osd_sender *sender = peer->sender;
    unsigned limit = sender->queue->connection_limit;
    uint64_t now = coarse_now_ms();

    if (!for_resend)
        limit -= limit / RESEND_RESERVE_SHARE;
    if (now < peer->next_attempt_ms)
        return;
    if (g_connections++ >= limit) {
        g_connections--;
        peer->next_attempt_ms = now + TICK_MS;
        osd_count_event(peer->osd, REASON_NO_DESCRIPTOR);
        return;
    }
    peer->used_ms = now;
    LIST_INSERT_HEAD(&sender->open, peer, open_entry);
    enum reason trouble = msgr_open(&peer->link.connection, &sender->map->osds[peer->osd].address);
    if (trouble)
        disconnect(peer, trouble);
}

static struct peer *peer_of(struct osd_sender *sender, uint32_t osd)
{
    if (spdk_unlikely(osd >= sender->peer_count)) {
        struct peer **peers = reallocarray(sender->peers, osd + 1, sizeof(*peers));

        if (!peers)
            return NULL;
        memset(peers + sender->peer_count, 0, (osd + 1 - sender->peer_count) * sizeof(*peers));
        sender->peers = peers;
        sender->peer_count = osd + 1;
    }
    if (spdk_unlikely(!sender->peers[osd]) && (sender->peers[osd] = malloc(sizeof(struct peer)))) {
        *sender->peers[osd] = (struct peer){.sender = sender, .osd = osd};
        osd_link_init(&sender->peers[osd]->link, &sender->queue->workspace, &sender->identity);
    }
    return sender->peers[osd];
}

static bool is_ready(const struct peer *peer)
{
    return peer && peer->link.connection.state == CONNECTION_READY;
}

/* The peer at the end of an open route, with a connection under way if it had none. Otherwise NULL. */
static struct peer *reach_primary(struct osd_sender *sender, const struct route *route, bool for_resend)
{
    struct peer *peer = route->open ? peer_of(sender, route->pg.primary) : NULL;

    if (peer && spdk_unlikely(peer->link.connection.state == CONNECTION_CLOSED))
        connect_peer(peer, for_resend);
    return peer;
}

static void enqueue(struct peer *peer, struct osd_request *request, const struct route *route)
{
    request->osd = peer->osd;
    request->envelope.epoch = peer->sender->map->epoch;
    request->envelope.pg = route->pg_number;
    request->envelope.shard = route->pg.shard;
    request->envelope.hash = route->hash;
    request->queued_ms = peer->used_ms = coarse_now_ms();
    osd_link_enqueue(&peer->link, request);
}

static void send_with_batch(struct peer *peer)
{
    if (!peer->due) {
        peer->due = true;
        SLIST_INSERT_HEAD(&peer->sender->queue->due, peer, due_entry);
    }
    wake(peer->sender->queue);
}

static void refresh_map(struct osd_sender *sender)
{
    if (spdk_unlikely(ceph_map_refresh(sender->identity.session, &sender->map))) {
        sender->map_is_new = true;
        wake(sender->queue);
    }
}

static void begin_request(struct osd_queue *queue, struct osd_request *request)
{
    request->result = 0;
    request->unanswered = REASON_NONE;
    request->exposed.epoch = 0;
    request->has_read_crc = false;
    request->loans = NULL;
    request->stalls = 0;
    request->envelope = (struct osd_envelope){.tid = ++queue->last_tid};
    if (request->call.access == OSD_WRITES) {
        uint64_t now = clock_ns(CLOCK_REALTIME_COARSE);

        request->envelope.mtime_sec = now / NS_PER_SEC;
        request->envelope.mtime_nsec = now % NS_PER_SEC;
    }
}

enum reason osd_submit(struct osd_sender *sender, struct osd_request *request)
{
    struct osd_queue *queue = sender->queue;

    assert_owner(queue);
    queue->used = true;
    if (spdk_unlikely(!queue->ticking))
        set_timer(queue, TICK_MS);
    /* Every time, so that a request never carries an epoch older than a fence that came before it. */
    refresh_map(sender);
    struct route route = route_find(sender->map, &request->call);
    if (spdk_unlikely(!route.pool || route.pool->obstacle))
        return REASON_POOL_EXCLUDED;
    if (spdk_unlikely(route.full))
        return REASON_PG_UNAVAILABLE;
    struct peer *peer = reach_primary(sender, &route, false);
    if (spdk_unlikely(!is_ready(peer)))
        return route.open ? REASON_NOT_CONNECTED : REASON_PG_UNAVAILABLE;
    /* A request to an idle OSD goes at once. Behind others it loses nothing by waiting for its batch. */
    bool alone = !queue->woken && osd_link_is_idle(&peer->link);
    begin_request(queue, request);
    enqueue(peer, request, &route);
    if (alone)
        send_now(peer);
    else
        send_with_batch(peer);
    return REASON_NONE;
}

int32_t osd_find_primary(const struct osd_queue *queue, const struct ceph_session *session, const struct osd_call *call)
{
    const struct osd_sender *sender;

    LIST_FOREACH (sender, &queue->senders, entry) {
        if (sender->identity.session == session && sender->map) {
            struct route route = route_find(sender->map, call);

            return route.pool ? route.pg.primary : -1;
        }
    }
    return -1;
}

void osd_recall(struct osd_sender *sender, const struct object_set *objects)
{
    struct osd_request *request, *next;
    struct peer *peer;

    assert_owner(sender->queue);
    LIST_FOREACH (peer, &sender->open, open_entry) {
        TAILQ_FOREACH_SAFE (request, &peer->link.unsealed, entry, next) {
            if (request->call.objects == objects && !request->exposed.epoch) {
                TAILQ_REMOVE(&peer->link.unsealed, request, entry);
                give_back(sender, request, REASON_WITHDRAWN);
                wake(sender->queue);
            }
        }
    }
}

static bool may_have_dropped_any(const struct ceph_map *map, struct osd_request_list *requests)
{
    struct osd_request *request;

    TAILQ_FOREACH (request, requests, entry) {
        struct route route = route_find(map, &request->call);

        if (route_may_have_dropped(&route, request))
            return true;
    }
    return false;
}

static void follow_map(struct osd_sender *sender)
{
    const struct ceph_map *map = sender->map;
    struct peer *peer, *next;

    sender->map_is_new = false;
    LIST_FOREACH_SAFE (peer, &sender->open, open_entry, next) {
        struct osd_link *link = &peer->link;

        if (peer->osd >= map->osd_count ||
            memcmp(&map->osds[peer->osd].address, &link->connection.address, sizeof(struct ceph_address)) != 0 ||
            may_have_dropped_any(map, &link->sealed) || may_have_dropped_any(map, &link->unsealed))
            disconnect(peer, REASON_MAP_CHANGED);
    }
}

static enum primary_state state_of(const struct peer *primary)
{
    if (is_ready(primary))
        return PRIMARY_READY;
    return primary && primary->counted_as_refusing ? PRIMARY_REFUSES_US : PRIMARY_UNCONNECTED;
}

/*
 * A full OSD drops writes without a word, and nobody could stop waiting for one. So the resend is a write that changes
 * nothing. An erasure-coded pool refuses that op, but logs the request's id all the same. Once it is answered no
 * earlier copy can land, and the request fails with ENOSPC. It never gets its data back, since the OSD would take that
 * for a repeat.
 */
static void call_off(struct osd_request *request)
{
    request->envelope.full_try = true;
    request->call.op_count = 1;
    request->call.ops[0] = (struct osd_op){OSD_OP_CLEAR_OMAP};
    request->call.data.length = 0;
    request->call.data_crc = NULL;
}

static void resend_stranded(struct osd_sender *sender)
{
    struct osd_request *request, *next;

    /* First, so that no connection to an OSD's old address is taken for a ready one. */
    if (sender->map_is_new)
        follow_map(sender);
    sender->resends_due = false;
    TAILQ_FOREACH_SAFE (request, &sender->stranded, entry, next) {
        struct route route = route_find(sender->map, &request->call);
        struct peer *peer = reach_primary(sender, &route, true);
        enum resend_verdict verdict = route_judge_resend(sender->map, &route, request, state_of(peer));

        if (verdict == RESEND_LATER)
            continue;
        TAILQ_REMOVE(&sender->stranded, request, entry);
        if (verdict == RESEND_NEVER) {
            give_back(sender, request, REASON_CONNECTION_LOST);
        } else {
            if (route.full)
                call_off(request);
            request->envelope.attempt++;
            enqueue(peer, request, &route);
            send_with_batch(peer);
        }
    }
}

static enum reason overdue_reason(struct peer *peer, uint64_t now, bool short_of_connections)
{
    struct osd_request *oldest = TAILQ_FIRST(&peer->link.sealed);

    if (!is_ready(peer))
        return now - peer->used_ms >= GREETING_LIMIT_MS ? REASON_STALLED : REASON_NONE;
    if (osd_link_is_idle(&peer->link))
        return short_of_connections || now - peer->used_ms >= IDLE_LIMIT_MS ? REASON_IDLE : REASON_NONE;
    if (!oldest || now - oldest->queued_ms < (uint64_t)STALL_LIMIT_MS << oldest->stalls)
        return REASON_NONE;
    oldest->stalls = spdk_min(oldest->stalls + 1, MAX_STALL_DOUBLINGS);
    return REASON_STALLED;
}

static void probe_done(struct osd_request *request)
{
    SPDK_CONTAINEROF(request, struct probe, request)->in_flight = false;
}

/*
 * A request may be stuck because its OSD has died and we have not heard, for want of a monitor. Any other OSD answers a
 * request from an old epoch with its maps, so ask one about a neighbouring object. librbd's watches do that for librbd.
 */
static void probe_for_maps(struct osd_sender *sender, const struct osd_request *stuck, uint64_t now)
{
    struct probe *probe = &sender->probe;

    if (!stuck || probe->in_flight || now - stuck->queued_ms < PROBE_PERIOD_MS || now < probe->next_ms)
        return;
    probe->next_ms = now + PROBE_PERIOD_MS;
    probe->objects = *stuck->call.objects;
    probe->request = (struct osd_request){{&probe->objects, 0, OSD_READS, 1, {{OSD_OP_STAT}}}, probe_done};
    for (; probe->request.call.object < PROBE_CANDIDATES; probe->request.call.object++) {
        struct route route = route_find(sender->map, &probe->request.call);
        struct peer *peer = route.open ? peer_of(sender, route.pg.primary) : NULL;

        /* One that has requests will send its maps anyway, and one that has failed us may be dead too. */
        if (peer && peer->osd != stuck->osd && osd_link_is_idle(&peer->link) && now >= peer->next_attempt_ms &&
            peer->link.connection.state != CONNECTION_GREETING) {
            probe->in_flight = osd_submit(sender, &probe->request) == REASON_NONE;
            return;
        }
    }
}

/* Returns whether the sender has anything under way. */
static bool tick_sender(struct osd_sender *sender, uint64_t now)
{
    /* Resends have used up their reserve, and more may be waiting, on any thread. */
    bool short_of_connections = g_connections >= sender->queue->connection_limit, busy = false;
    const struct osd_request *longest_waiting = NULL;
    struct peer *peer, *next;

    refresh_map(sender);
    LIST_FOREACH_SAFE (peer, &sender->open, open_entry, next) {
        enum reason overdue = overdue_reason(peer, now, short_of_connections);

        busy |= !is_ready(peer) || !osd_link_is_idle(&peer->link);
        if (overdue)
            disconnect(peer, overdue);
        const struct osd_request *oldest = TAILQ_FIRST(&peer->link.sealed);
        if (oldest && (!longest_waiting || oldest->queued_ms < longest_waiting->queued_ms))
            longest_waiting = oldest;
    }
    probe_for_maps(sender, TAILQ_FIRST(&sender->stranded) ?: longest_waiting, now);
    resend_stranded(sender);
    return busy || !TAILQ_EMPTY(&sender->stranded);
}

static void tick(struct osd_queue *queue)
{
    bool busy = queue->used || !TAILQ_EMPTY(&queue->lent), connected = false;
    struct osd_sender *sender;

    queue->timer_expired = false;
    LIST_FOREACH (sender, &queue->senders, entry) {
        busy |= tick_sender(sender, coarse_now_ms());
        connected |= !LIST_EMPTY(&sender->open);
    }
    queue->used = false;
    if (!busy)
        set_timer(queue, connected ? IDLE_LIMIT_MS : 0);
    else if (!queue->ticking)
        set_timer(queue, TICK_MS);
}

static void call_back(struct osd_queue *queue)
{
    struct osd_request *request;

    TAILQ_CONCAT(&queue->workspace.answered, &queue->lent, entry);
    while ((request = TAILQ_FIRST(&queue->workspace.answered))) {
        TAILQ_REMOVE(&queue->workspace.answered, request, entry);
        /* Its buffer would go to another command. A report or a tick brings us back here. */
        if (spdk_unlikely(!osd_request_reclaim_data(request))) {
            TAILQ_INSERT_TAIL(&queue->lent, request, entry);
            if (!queue->ticking)
                set_timer(queue, TICK_MS);
            continue;
        }
        if (spdk_unlikely(request->envelope.full_try) && !request->unanswered)
            request->result = -ENOSPC;
        request->done(request);
    }
}

static void send_due(struct osd_queue *queue)
{
    struct peer *peer;

    while ((peer = SLIST_FIRST(&queue->due))) {
        SLIST_REMOVE_HEAD(&queue->due, due_entry);
        peer->due = false;
        if (is_ready(peer) && !peer->link.connection.awaiting_room)
            send_now(peer);
    }
}

static void call_back_and_send(struct osd_queue *queue)
{
    struct osd_sender *sender;

    do {
        call_back(queue);
        LIST_FOREACH (sender, &queue->senders, entry) {
            if (spdk_unlikely(sender->map_is_new || sender->resends_due))
                resend_stranded(sender);
        }
        send_due(queue);
    } while (!TAILQ_EMPTY(&queue->workspace.answered));
}

static void serve_peer(struct peer *peer, uint32_t events)
{
    struct msgr_connection *connection = &peer->link.connection;
    bool was_ready = is_ready(peer);
    enum reason trouble = events & ~EPOLLOUT ? msgr_receive(connection) : REASON_NONE;

    if (!trouble && events & EPOLLOUT)
        trouble = msgr_send(connection);
    if (trouble) {
        disconnect(peer, trouble);
    } else if (!was_ready && is_ready(peer)) {
        peer->retry_ms = 0;
        note_refusal(peer, false);
    }
    peer->sender->resends_due |= was_ready != is_ready(peer);
}

void osd_queue_flush(struct osd_queue *queue)
{
    struct peer *peer;

    assert_owner(queue);
    queue->woken = true;
    /* First, so that these packets acknowledge the replies. Otherwise reading them would send a packet to do that. */
    call_back_and_send(queue);
    while ((peer = LIST_FIRST(&queue->stirred)))
        serve_peer(peer, take_events(peer));
    if (queue->timer_expired)
        tick(queue);
    call_back_and_send(queue);
    queue->woken = false;
}

static void note_events(struct osd_link *link, uint32_t events)
{
    struct peer *peer = SPDK_CONTAINEROF(link, struct peer, link);

    if (!peer->events)
        LIST_INSERT_HEAD(&peer->sender->queue->stirred, peer, stirred_entry);
    peer->events |= events;
    wake(peer->sender->queue);
}

static int note_timer(void *context)
{
    struct osd_queue *queue = context;
    uint64_t expirations;

    if (read(queue->timer_fd, &expirations, sizeof(expirations)) > 0) {
        queue->timer_expired = true;
        wake(queue);
    }
    return 0;
}

struct osd_sender *osd_sender_get(struct osd_queue *queue, struct ceph_session *session,
                                  const struct ceph_address *address)
{
    static atomic_uint senders;
    struct osd_sender *sender;

    LIST_FOREACH (sender, &queue->senders, entry) {
        if (sender->identity.session == session && memcmp(&sender->identity.address, address, sizeof(*address)) == 0)
            break;
    }
    if (!sender) {
        if (!(sender = calloc(1, sizeof(*sender))))
            return NULL;
        sender->queue = queue;
        /* The incarnation keeps the request ids of any two senders apart. */
        sender->identity = (struct msgr_identity){session, *address, ceph_session_global_id(session),
                                                  ceph_supported_features(), ++senders};
        TAILQ_INIT(&sender->stranded);
        LIST_INSERT_HEAD(&queue->senders, sender, entry);
    }
    sender->references++;
    return sender;
}

void osd_sender_put(struct osd_sender *sender)
{
    struct osd_queue *queue = sender->queue;
    bool woken = queue->woken;

    if (--sender->references > 0)
        return;
    queue->woken = true; /* with no requests there is nothing to flush, and the queue may be about to go */
    for (uint32_t osd = 0; osd < sender->peer_count; osd++) {
        struct peer *peer = sender->peers[osd];

        if (!peer)
            continue;
        if (peer->link.connection.state != CONNECTION_CLOSED)
            disconnect(peer, REASON_IDLE);
        if (peer->due)
            SLIST_REMOVE(&queue->due, peer, peer, due_entry);
        note_refusal(peer, false);
        free(peer);
    }
    assert(TAILQ_EMPTY(&sender->stranded));
    if (sender->probe.in_flight)
        TAILQ_REMOVE(&queue->workspace.answered, &sender->probe.request, entry);
    queue->woken = woken;
    LIST_REMOVE(sender, entry);
    ceph_map_release(sender->map);
    free(sender->peers);
    free(sender);
}

bool osd_queues_are_refused(void)
{
    return g_refusing_peers > 0;
}

const struct reason_counts *osd_events(void)
{
    return &g_events;
}

struct osd_queue *osd_queue_create(void (*wake_owner)(struct osd_queue *queue))
{
    struct osd_queue *queue = calloc(1, sizeof(*queue));
    struct rlimit descriptors;

    if (!queue)
        return NULL;
    getrlimit(RLIMIT_NOFILE, &descriptors);
    queue->connection_limit = spdk_min(descriptors.rlim_cur / DESCRIPTOR_SHARE, UINT_MAX);
    queue->owner = pthread_self();
    queue->wake = wake_owner;
    TAILQ_INIT(&queue->workspace.answered);
    TAILQ_INIT(&queue->lent);
    queue->workspace.stirred = note_events;
    queue->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    if (spdk_fd_group_create(&queue->workspace.msgr.sockets) != 0 ||
        spdk_fd_group_add(osd_queue_events(queue), queue->timer_fd, note_timer, queue, "osd timer") != 0) {
        close(queue->timer_fd);
        queue->timer_fd = -1;
        osd_queue_destroy(queue);
        return NULL;
    }
    return queue;
}

void osd_queue_destroy(struct osd_queue *queue)
{
    if (queue->timer_fd >= 0) {
        spdk_fd_group_remove(osd_queue_events(queue), queue->timer_fd);
        close(queue->timer_fd);
    }
    msgr_workspace_destroy(&queue->workspace.msgr);
    free(queue);
}

struct spdk_fd_group *osd_queue_events(const struct osd_queue *queue)
{
    return queue->workspace.msgr.sockets;
}
