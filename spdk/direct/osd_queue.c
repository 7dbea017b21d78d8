#include "direct/osd_queue.h"

#include "spdk/stdinc.h"
#include "spdk/likely.h"
#include "spdk/util.h"

#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#define TICK_MS 100
#define GREETING_LIMIT_MS 10000
#define FIRST_RETRY_MS 50
#define LAST_RETRY_MS 3200
#define IDLE_LIMIT_MS 60000
/* An OSD drops some requests without a word. Starting afresh makes work for a slow one, so this doubles each time. */
#define STALL_LIMIT_MS 30000
#define MAX_STALL_DOUBLINGS 5
#define EVENTS_PER_POLL 64
/* The rest of the descriptors are for hosts and librbd. */
#define DESCRIPTOR_SHARE 4
#define RESEND_RESERVE_SHARE 8

/* A sender's dealings with one OSD. */
struct peer {
    struct osd_connection connection;
    struct osd_sender *sender;
    uint32_t osd, retry_ms;
    uint64_t used_ms, next_attempt_ms;
    bool due, counted_as_refusing;
    LIST_ENTRY(peer) open_link;
    SLIST_ENTRY(peer) due_link;
};

struct osd_sender {
    struct osd_queue *queue;
    struct osd_identity identity;
    unsigned references;
    const struct ceph_map *map;
    bool map_is_new;
    uint32_t peer_count;
    struct peer **peers; /* by OSD number, made on demand */
    LIST_HEAD(, peer) open;
    struct osd_request_list stranded; /* writes of unknown fate, waiting for a connection */
    LIST_ENTRY(osd_sender) link;
};

struct osd_queue {
    void (*wake)(struct osd_queue *queue);
    bool woken, ticking, used;
    int timer_fd;
    unsigned connection_limit;
    uint64_t last_tid;
    LIST_HEAD(, osd_sender) senders;
    SLIST_HEAD(, peer) due; /* those with something to send */
    struct osd_workspace workspace;
};

static atomic_uint g_connections, g_refusing_peers;

static uint64_t now_ms(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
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

static void give_back(struct osd_sender *sender, struct osd_request *request)
{
    request->result = -EAGAIN;
    TAILQ_INSERT_TAIL(&sender->queue->workspace.answered, request, link);
}

static void note_refusal(struct peer *peer, bool refusing)
{
    if (refusing != peer->counted_as_refusing)
        g_refusing_peers += refusing ? 1 : -1;
    peer->counted_as_refusing = refusing;
}

/* The only way in which a request leaves a connection unanswered, so it is never on two. */
static void disconnect(struct peer *peer)
{
    struct osd_request_list orphans = TAILQ_HEAD_INITIALIZER(orphans);
    struct osd_request *request, *next;

    if (peer->connection.state == CONNECTION_GREETING) {
        peer->retry_ms = peer->retry_ms ? spdk_min(2 * peer->retry_ms, LAST_RETRY_MS) : FIRST_RETRY_MS;
        peer->next_attempt_ms = now_ms() + peer->retry_ms;
        note_refusal(peer, peer->connection.refused);
    }
    osd_connection_close(&peer->connection, &orphans);
    LIST_REMOVE(peer, open_link);
    g_connections--;
    TAILQ_FOREACH_SAFE (request, &orphans, link, next) {
        if (request->op.snaps && request->exposed)
            TAILQ_INSERT_TAIL(&peer->sender->stranded, request, link);
        else
            give_back(peer->sender, request);
    }
    wake(peer->sender->queue);
}

static void connect_peer(struct peer *peer, bool for_resend)
{
    struct osd_sender *sender = peer->sender;
    unsigned limit = sender->queue->connection_limit;
    uint64_t now = now_ms();

    if (!for_resend)
        limit -= limit / RESEND_RESERVE_SHARE;
    if (now < peer->next_attempt_ms || g_connections >= limit)
        return;
    if (g_connections++ >= limit) {
        g_connections--;
        return;
    }
    peer->used_ms = now;
    LIST_INSERT_HEAD(&sender->open, peer, open_link);
    if (!osd_connection_open(&peer->connection, &sender->map->osds[peer->osd]))
        disconnect(peer);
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
    if (spdk_unlikely(!sender->peers[osd]) && (sender->peers[osd] = malloc(sizeof(struct peer))))
        *sender->peers[osd] = (struct peer){{&sender->queue->workspace, &sender->identity}, sender, osd};
    return sender->peers[osd];
}

/* Where the sender's map puts a request. */
struct route {
    const struct ceph_pool *pool; /* NULL if it is not for us to use */
    const struct ceph_pg_route *pg;
    uint32_t pg_number;
    bool open; /* not paused, and to an OSD that is up */
    bool unreachable;
};

static struct route find_route(const struct ceph_map *map, struct osd_request *request)
{
    struct route route = {.pool = ceph_find_pool(map, request->op.objects->pool)};
    char key[OSD_MAX_KEY_BYTES];

    if (spdk_unlikely(!route.pool || route.pool->obstacle))
        return (struct route){0};
    route.pg_number = ceph_locate(route.pool, key, osd_placement_key(&request->op, key), &request->envelope.hash);
    route.pg = &route.pool->pgs[route.pg_number];
    if ((uint32_t)route.pg->primary < map->osd_count) {
        route.unreachable = map->osds[route.pg->primary].type == 0;
        route.open = !route.unreachable && !(request->op.snaps ? route.pool->writes_paused : route.pool->reads_paused);
    }
    return route;
}

static struct peer *ready_peer(struct osd_sender *sender, const struct route *route, bool for_resend)
{
    struct peer *peer = route->open ? peer_of(sender, route->pg->primary) : NULL;

    if (spdk_likely(peer && peer->connection.state == CONNECTION_READY))
        return peer;
    if (peer && peer->connection.state == CONNECTION_CLOSED)
        connect_peer(peer, for_resend);
    return NULL;
}

static void enqueue(struct peer *peer, struct osd_request *request, const struct route *route)
{
    request->envelope.epoch = peer->sender->map->epoch;
    request->envelope.pg = route->pg_number;
    request->queued_ms = peer->used_ms = now_ms();
    osd_connection_enqueue(&peer->connection, request);
}

static void send_with_batch(struct peer *peer)
{
    if (!peer->due) {
        peer->due = true;
        SLIST_INSERT_HEAD(&peer->sender->queue->due, peer, due_link);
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

bool osd_submit(struct osd_sender *sender, struct osd_request *request)
{
    struct osd_queue *queue = sender->queue;

    queue->used = true;
    if (spdk_unlikely(!queue->ticking))
        set_timer(queue, TICK_MS);
    /* Every time, so that a request never carries an epoch older than a fence that came before it. */
    refresh_map(sender);
    request->envelope = (struct osd_envelope){.tid = ++queue->last_tid};
    struct route route = find_route(sender->map, request);
    struct peer *peer = ready_peer(sender, &route, false);
    if (spdk_unlikely(!peer))
        return false;
    request->exposed = false;
    request->stalls = 0;
    if (request->op.snaps) {
        struct timespec now;

        clock_gettime(CLOCK_REALTIME_COARSE, &now);
        request->envelope.mtime_sec = now.tv_sec;
        request->envelope.mtime_nsec = now.tv_nsec;
        request->envelope.data_crc =
            request->op.data_crc ? *request->op.data_crc : frame_crc_span(FRAME_CRC_SEED, request->op.data);
    }
    /* A request to an idle OSD goes at once. Behind others it loses nothing by waiting for its batch. */
    bool alone = !queue->woken && osd_connection_is_idle(&peer->connection);
    enqueue(peer, request, &route);
    if (!alone)
        send_with_batch(peer);
    else if (!osd_connection_send(&peer->connection))
        disconnect(peer);
    return true;
}

static bool may_have_been_dropped(const struct ceph_map *map, struct osd_request_list *requests)
{
    struct osd_request *request;

    TAILQ_FOREACH (request, requests, link) {
        struct route route = find_route(map, request);

        if (!route.pool || route.pg->since > request->envelope.epoch)
            return true;
    }
    return false;
}

static void follow_map(struct osd_sender *sender)
{
    const struct ceph_map *map = sender->map;
    struct peer *peer, *next;

    sender->map_is_new = false;
    LIST_FOREACH_SAFE (peer, &sender->open, open_link, next) {
        struct osd_connection *connection = &peer->connection;

        if (peer->osd >= map->osd_count ||
            memcmp(&map->osds[peer->osd], &connection->address, sizeof(connection->address)) != 0 ||
            may_have_been_dropped(map, &connection->sent) || may_have_been_dropped(map, &connection->unsent))
            disconnect(peer);
    }
}

/* True when we can never send the write again, and the OSDs have been through a change that voids its old copy. */
static bool is_void(struct osd_sender *sender, const struct osd_request *request, const struct route *route)
{
    if (!route->pool)
        return true;
    struct peer *peer = route->open ? peer_of(sender, route->pg->primary) : NULL;
    return (route->unreachable || (peer && peer->counted_as_refusing)) && route->pg->since > request->envelope.epoch;
}

/* With the same id, so that an OSD which has done the write only repeats its answer. */
static void resend_stranded(struct osd_sender *sender)
{
    struct osd_request *request, *next;

    TAILQ_FOREACH_SAFE (request, &sender->stranded, link, next) {
        struct route route = find_route(sender->map, request);
        struct peer *peer = ready_peer(sender, &route, true);

        if (peer) {
            TAILQ_REMOVE(&sender->stranded, request, link);
            request->envelope.attempt++;
            enqueue(peer, request, &route);
            send_with_batch(peer);
        } else if (is_void(sender, request, &route)) {
            TAILQ_REMOVE(&sender->stranded, request, link);
            give_back(sender, request);
        }
    }
}

static bool is_overdue(struct peer *peer, uint64_t now)
{
    struct osd_request *oldest = TAILQ_FIRST(&peer->connection.sent);

    if (peer->connection.state == CONNECTION_GREETING)
        return now - peer->used_ms >= GREETING_LIMIT_MS;
    if (!oldest)
        return osd_connection_is_idle(&peer->connection) && now - peer->used_ms >= IDLE_LIMIT_MS;
    if (now - oldest->queued_ms < (uint64_t)STALL_LIMIT_MS << oldest->stalls)
        return false;
    oldest->stalls = spdk_min(oldest->stalls + 1, MAX_STALL_DOUBLINGS);
    return true;
}

static void tick(struct osd_queue *queue)
{
    bool busy = queue->used, connected = false, short_of_connections = g_connections >= queue->connection_limit;
    uint64_t expirations, now = now_ms();
    struct osd_sender *sender;
    struct peer *peer, *next;

    if (read(queue->timer_fd, &expirations, sizeof(expirations)) < 0)
        return;
    LIST_FOREACH (sender, &queue->senders, link) {
        refresh_map(sender);
        LIST_FOREACH_SAFE (peer, &sender->open, open_link, next) {
            bool idle = peer->connection.state == CONNECTION_READY && osd_connection_is_idle(&peer->connection);

            busy |= !idle;
            /* Resends have used up their reserve, and more may be waiting, on any thread. */
            if (is_overdue(peer, now) || (idle && short_of_connections))
                disconnect(peer);
        }
        resend_stranded(sender);
        busy |= !TAILQ_EMPTY(&sender->stranded);
        connected |= !LIST_EMPTY(&sender->open);
    }
    queue->used = false;
    if (!busy || !queue->ticking)
        set_timer(queue, busy ? TICK_MS : connected ? IDLE_LIMIT_MS : 0);
}

static void call_back(struct osd_queue *queue)
{
    struct osd_request *request;

    while ((request = TAILQ_FIRST(&queue->workspace.answered))) {
        TAILQ_REMOVE(&queue->workspace.answered, request, link);
        request->done(request, request->result);
    }
}

static void send_due(struct osd_queue *queue)
{
    struct peer *peer;

    while ((peer = SLIST_FIRST(&queue->due))) {
        SLIST_REMOVE_HEAD(&queue->due, due_link);
        peer->due = false;
        if (peer->connection.state == CONNECTION_READY && !peer->connection.awaiting_room &&
            !osd_connection_send(&peer->connection))
            disconnect(peer);
    }
}

void osd_queue_flush(struct osd_queue *queue)
{
    struct osd_sender *sender;

    queue->woken = true;
    do {
        call_back(queue);
        LIST_FOREACH (sender, &queue->senders, link) {
            if (spdk_unlikely(sender->map_is_new)) {
                follow_map(sender);
                resend_stranded(sender);
            }
        }
        send_due(queue);
    } while (!TAILQ_EMPTY(&queue->workspace.answered));
    queue->woken = false;
}

static void serve_peer(struct peer *peer, uint32_t events)
{
    struct osd_connection *connection = &peer->connection;
    bool greeting = connection->state == CONNECTION_GREETING;

    if ((events & ~EPOLLOUT && !osd_connection_receive(connection)) ||
        (events & EPOLLOUT && !osd_connection_send(connection))) {
        disconnect(peer);
        if (!greeting)
            resend_stranded(peer->sender);
    } else if (greeting && connection->state == CONNECTION_READY) {
        peer->retry_ms = 0;
        note_refusal(peer, false);
        resend_stranded(peer->sender);
    }
}

bool osd_queue_poll(struct osd_queue *queue)
{
    struct epoll_event events[EVENTS_PER_POLL];
    int count = epoll_wait(queue->workspace.epoll_fd, events, EVENTS_PER_POLL, 0);
    bool timer_expired = false;

    if (count <= 0)
        return false;
    queue->woken = true; /* we flush below */
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr)
            serve_peer(SPDK_CONTAINEROF(events[i].data.ptr, struct peer, connection), events[i].events);
        else
            timer_expired = true;
    }
    /* Last, since it closes connections that the events refer to. */
    if (timer_expired)
        tick(queue);
    osd_queue_flush(queue);
    return true;
}

struct osd_sender *osd_sender_get(struct osd_queue *queue, struct ceph_session *session,
                                  const struct ceph_address *address)
{
    static atomic_uint senders;
    struct osd_sender *sender;

    LIST_FOREACH (sender, &queue->senders, link) {
        if (sender->identity.session == session && memcmp(&sender->identity.address, address, sizeof(*address)) == 0)
            break;
    }
    if (!sender) {
        if (!(sender = calloc(1, sizeof(*sender))))
            return NULL;
        sender->queue = queue;
        /* The incarnation keeps the request ids of any two senders apart. */
        sender->identity = (struct osd_identity){
            session, *address, {ceph_session_global_id(session), ceph_supported_features(), ++senders}};
        TAILQ_INIT(&sender->stranded);
        LIST_INSERT_HEAD(&queue->senders, sender, link);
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
        if (peer->connection.state != CONNECTION_CLOSED)
            disconnect(peer);
        note_refusal(peer, false);
        free(peer);
    }
    queue->woken = woken;
    LIST_REMOVE(sender, link);
    ceph_map_release(sender->map);
    free(sender->peers);
    free(sender);
}

bool osd_queues_are_refused(void)
{
    return g_refusing_peers > 0;
}

struct osd_queue *osd_queue_create(void (*wake_owner)(struct osd_queue *queue))
{
    struct osd_queue *queue = calloc(1, sizeof(*queue));
    struct rlimit descriptors;

    if (!queue)
        return NULL;
    getrlimit(RLIMIT_NOFILE, &descriptors);
    queue->connection_limit = spdk_min(descriptors.rlim_cur / DESCRIPTOR_SHARE, UINT_MAX);
    queue->wake = wake_owner;
    TAILQ_INIT(&queue->workspace.answered);
    queue->workspace.epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    queue->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    if (epoll_ctl(queue->workspace.epoll_fd, EPOLL_CTL_ADD, queue->timer_fd, &(struct epoll_event){EPOLLIN}) != 0) {
        osd_queue_destroy(queue);
        return NULL;
    }
    return queue;
}

void osd_queue_destroy(struct osd_queue *queue)
{
    close(queue->timer_fd);
    close(queue->workspace.epoll_fd);
    free(queue);
}

int osd_queue_fd(const struct osd_queue *queue)
{
    return queue->workspace.epoll_fd;
}
