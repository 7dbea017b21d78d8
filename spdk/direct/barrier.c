/*
 * A snapshot taken with --skip-quiesce is announced only when it is complete. Until then librbd's writes already
 * miss it while direct ones still land in it, so a later write could be in the snapshot and an earlier one not.
 * Hence no change made by librbd is acknowledged under a grant without a look at librbd's list of snapshots.
 * That look can block, so it has a thread of its own, which takes the requests in batches.
 */
#include "direct/barrier.h"

#include "spdk/util.h"

#include "rbd/fenced.h"

struct held_notice {
    struct notice notice;
    SLIST_ENTRY(held_notice) entry;
};

struct barrier {
    pthread_mutex_t lock;
    atomic_bool armed; /* direct writes may be in flight */
    /* Of the grant that they are under. */
    _Atomic uint64_t stamp, newest_snapshot;
    SLIST_HEAD(, held_notice) notices;
    struct rbd_request_queue requests;
    uint64_t checked_round; /* the checking thread's own */
};

static pthread_mutex_t g_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t g_work = PTHREAD_COND_INITIALIZER;
static struct rbd_request_queue g_waiting = STAILQ_HEAD_INITIALIZER(g_waiting);
static bool g_started;

static bool has_snapshot_after(rbd_image_t handle, uint64_t id)
{
    rbd_snap_info_t few[16], *snapshots = few, *many = NULL;
    int room = SPDK_COUNTOF(few), count = exit_if_fenced(rbd_snap_list(handle, snapshots, &room));

    if (count == -ERANGE && (snapshots = many = calloc(room, sizeof(*many))))
        count = rbd_snap_list(handle, snapshots, &room);
    bool found = count < 0;
    for (int i = 0; i < count; i++)
        found |= snapshots[i].id > id;
    if (count >= 0)
        rbd_snap_list_end(snapshots);
    free(many);
    return found;
}

static struct direct_image **image_slot(struct rbd_request *request)
{
    return (struct direct_image **)request->engine_state;
}

static bool grant_is_void(const struct direct_image *direct)
{
    return direct->barrier->stamp != direct->signals.disturbances;
}

static void pass_when_drained(struct direct_image *direct, struct rbd_request *request)
{
    struct barrier *barrier = direct->barrier;

    pthread_mutex_lock(&barrier->lock);
    bool draining = barrier->armed && grant_is_void(direct);
    if (draining)
        STAILQ_INSERT_TAIL(&barrier->requests, request, entry);
    pthread_mutex_unlock(&barrier->lock);
    if (!draining)
        rbd_request_send_home(request);
}

static void check_batch(struct rbd_request_queue *batch, uint64_t round)
{
    struct rbd_request *request, *next;

    STAILQ_FOREACH_SAFE (request, batch, entry, next) {
        struct direct_image *direct = *image_slot(request);
        struct barrier *barrier = direct->barrier;

        /* A void grant needs no look, which after a header change would have librbd read the header first. */
        if (barrier->checked_round != round && !grant_is_void(direct)) {
            uint64_t newest = barrier->newest_snapshot;

            if (has_snapshot_after(direct->image->io_handle, newest))
                direct_disturb(direct, GATE_GRANT_VOIDED);
            barrier->checked_round = round;
        }
        pass_when_drained(direct, request);
    }
}

static void *check_forever(void *unused)
{
    pthread_setname_np(pthread_self(), "snapshot-check");
    for (uint64_t round = 1;; round++) {
        struct rbd_request_queue batch = STAILQ_HEAD_INITIALIZER(batch);

        pthread_mutex_lock(&g_lock);
        while (STAILQ_EMPTY(&g_waiting))
            pthread_cond_wait(&g_work, &g_lock);
        STAILQ_CONCAT(&batch, &g_waiting);
        pthread_mutex_unlock(&g_lock);
        check_batch(&batch, round);
    }
    return NULL;
}

bool barrier_prepare(void)
{
    pthread_t thread;

    pthread_mutex_lock(&g_lock);
    if (!g_started)
        g_started = pthread_create(&thread, NULL, check_forever, NULL) == 0;
    bool started = g_started;
    pthread_mutex_unlock(&g_lock);
    return started;
}

bool barrier_hold_request(struct direct_image *direct, struct rbd_request *request)
{
    if (!direct->barrier->armed)
        return false;
    *image_slot(request) = direct;
    pthread_mutex_lock(&g_lock);
    STAILQ_INSERT_TAIL(&g_waiting, request, entry);
    pthread_mutex_unlock(&g_lock);
    pthread_cond_signal(&g_work);
    return true;
}

void barrier_hold_notice(struct direct_image *direct, const struct notice *notice)
{
    struct barrier *barrier = direct->barrier;
    struct held_notice *held = NULL;

    pthread_mutex_lock(&barrier->lock);
    direct_disturb(direct, GATE_GRANT_VOIDED);
    bool armed = barrier->armed;
    /* Without memory it stays unanswered, and its sender waits for its time-out. */
    if (armed && (held = malloc(sizeof(*held)))) {
        held->notice = *notice;
        SLIST_INSERT_HEAD(&barrier->notices, held, entry);
    }
    pthread_mutex_unlock(&barrier->lock);
    if (!armed)
        header_watch_acknowledge(direct->image, notice);
}

void barrier_arm(struct direct_image *direct, const struct write_grant *grant)
{
    struct barrier *barrier = direct->barrier;

    pthread_mutex_lock(&barrier->lock);
    assert(!barrier->armed);
    barrier->newest_snapshot = grant->snaps->sequence;
    barrier->stamp = grant->stamp;
    barrier->armed = true;
    pthread_mutex_unlock(&barrier->lock);
}

void barrier_lift(struct direct_image *direct)
{
    struct barrier *barrier = direct->barrier;
    struct rbd_request *request;
    struct held_notice *held;

    pthread_mutex_lock(&barrier->lock);
    barrier->armed = false;
    while ((held = SLIST_FIRST(&barrier->notices))) {
        SLIST_REMOVE_HEAD(&barrier->notices, entry);
        header_watch_acknowledge(direct->image, &held->notice);
        free(held);
    }
    while ((request = STAILQ_FIRST(&barrier->requests))) {
        STAILQ_REMOVE_HEAD(&barrier->requests, entry);
        rbd_request_send_home(request);
    }
    pthread_mutex_unlock(&barrier->lock);
}

struct barrier *barrier_create(void)
{
    struct barrier *barrier = calloc(1, sizeof(*barrier));

    if (barrier) {
        pthread_mutex_init(&barrier->lock, NULL);
        STAILQ_INIT(&barrier->requests);
    }
    return barrier;
}

void barrier_destroy(struct barrier *barrier)
{
    assert(!barrier || !barrier->armed);
    free(barrier);
}
