/*
 * The image's exclusive lock. Left to itself, librbd hands the lock to whoever asks and does not tell us. So before
 * the first direct write we take that decision over, for as long as the image stays open: we watch the header for
 * requests, give the lock up when our writes have drained, and take it again when librbd refuses a request for want
 * of it.
 */
#include "direct/gate.h"

#include "bdev/lease.h"

/* Lets the requests that waited for the lock reach librbd, so that two writers take turns and both get on. */
#define SHORTEST_HOLD_US 10000

enum {
    NOTICE_ACQUIRED_LOCK = 0,
    NOTICE_RELEASED_LOCK = 1,
    NOTICE_REQUEST_LOCK = 2,
    NOTICE_HEADER_UPDATE = 3,
    NOTICE_RESIZE = 7,
};

/* Empty, since librbd's own watch gives the answer. It does not wait for the OSD. */
void acknowledge_notice(struct rbd_image *image, uint64_t notify_id, uint64_t watch)
{
    rados_notify_ack(image->pool, image->header_object, notify_id, watch, NULL, 0);
}

static void on_notice(void *arg, uint64_t notify_id, uint64_t watch, uint64_t notifier, void *data, size_t length)
{
    struct rbd_image *image = arg;
    struct direct_gate *gate = &image->direct;
    struct reader notice = {data, length};
    bool from_our_client = notifier == rados_get_instance_id(image->client->rados);

    get_bytes(&notice, 1 + 1 + 4); /* version and length */
    switch (get_u32(&notice)) {
    case NOTICE_HEADER_UPDATE:
        /*
         * `rbd snap create --skip-quiesce` returns once this is acknowledged, and no write may land in its snapshot
         * after that. Waiting in librbd's update callback would do as well, but all images share that one thread.
         */
        gate_acknowledge_when_drained(image, notify_id, watch);
        return;
    case NOTICE_REQUEST_LOCK:
        /* Our client may have the image open twice. A request that is wrongly taken for our own comes again. */
        if (image->spec.exclusive || (from_our_client && gate->acquiring))
            break;
        gate->lock_requested = true;
        gate_disturb(image);
        break;
    case NOTICE_ACQUIRED_LOCK:
        if (!from_our_client)
            gate_disturb(image);
        break;
    case NOTICE_RESIZE: /* a shrink cuts objects first and changes the header last */
        gate->header_changes++;
        gate_disturb(image);
        break;
    case NOTICE_RELEASED_LOCK:
        gate_disturb(image);
        break;
    }
    acknowledge_notice(image, notify_id, watch);
}

static void on_watch_error(void *arg, uint64_t watch, int error)
{
    struct rbd_image *image = arg;

    image->direct.watch_broken = true;
    gate_disturb(image);
}

static int watch_header(struct rbd_image *image)
{
    struct direct_gate *gate = &image->direct;

    if (gate->header_watch)
        return 0;
    int rc = rados_watch2(image->pool, image->header_object, &gate->header_watch, on_notice, on_watch_error, image);
    if (rc < 0)
        gate->header_watch = 0;
    return exit_if_fenced(rc);
}

void stop_watching_header(struct rbd_image *image)
{
    if (image->direct.header_watch) {
        rados_unwatch2(image->pool, image->direct.header_watch);
        rados_watch_flush(image->client->rados);
    }
    image->direct.header_watch = 0;
    image->direct.watch_broken = false;
}

int take_lock(struct rbd_image *image)
{
    struct direct_gate *gate = &image->direct;
    int rc = watch_header(image);

    if (rc < 0)
        return rc;
    gate->lock_is_ours_to_take = true;
    gate->acquiring = true;
    rc = exit_if_fenced(rbd_lock_acquire(image->handle, RBD_LOCK_MODE_EXCLUSIVE_TRANSIENT));
    gate->acquiring = false;
    return rc == -EINVAL ? 0 : rc; /* the feature has been disabled, so no lock is needed */
}

/* Also when the watch has broken, since we may have missed a request. */
void yield_lock(struct rbd_image *image)
{
    usleep(SHORTEST_HOLD_US);
    if (image->direct.watch_broken) {
        stop_watching_header(image);
        watch_header(image); /* or else take_lock() tries again */
    }
    image->direct.lock_requested = false;
    if (!image->spec.exclusive)
        exit_if_fenced(rbd_lock_release(image->handle));
}

static bool holds_lock(struct rbd_image *image)
{
    int owner = 0;

    return exit_if_fenced(rbd_is_exclusive_lock_owner(image->handle, &owner)) == 0 && owner;
}

/* librbd calls itself the owner while it is handing the lock over. Releasing waits for that to end. */
static bool take_lock_over_from_librbd(struct rbd_image *image)
{
    if (!holds_lock(image) || take_lock(image) < 0)
        return false;
    exit_if_fenced(rbd_lock_release(image->handle));
    return take_lock(image) == 0;
}

static struct snap_context *read_snap_context(struct rbd_image *image)
{
    char answer[8 + 4 + 8 * OSD_MAX_SNAPSHOTS];
    int length = exit_if_fenced(
        rados_exec(image->pool, image->header_object, "rbd", "get_snapcontext", NULL, 0, answer, sizeof(answer)));

    return length < 0 ? NULL : osd_decode_snap_context((struct reader){(uint8_t *)answer, length});
}

struct write_grant *make_grant(struct rbd_image *image)
{
    struct direct_gate *gate = &image->direct;
    /* An exclusive image has been locked since it was served, and librbd refuses every request for its lock. */
    bool locked_by_hand = gate->lock_is_ours_to_take || image->spec.exclusive;

    if (!start_snapshot_checks() || (!locked_by_hand && !take_lock_over_from_librbd(image)) || watch_header(image) < 0)
        return NULL;
    struct write_grant *grant = calloc(1, sizeof(*grant));
    if (!grant)
        return NULL;
    grant->stamp = ++gate->disturbances;
    if (!holds_lock(image) || !(grant->snaps = read_snap_context(image))) {
        free(grant);
        return NULL;
    }
    grant->prepared = object_bits_create(gate->size_bytes, gate->order);
    return grant;
}

void free_grant(struct write_grant *grant)
{
    if (grant) {
        free(grant->snaps);
        free(grant->prepared.words);
    }
    free(grant);
}
