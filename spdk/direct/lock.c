#include "direct/lock.h"

#include "spdk/util.h"

#include "direct/barrier.h"
#include "rbd/fenced.h"
#include "rbd/handover.h"
#include "util/clock.h"

/* Lets the requests that waited for the lock reach librbd, so that two writers take turns and both get on. */
#define SHORTEST_HOLD_US 10000
#define TAKEOVER_PAUSE_MS 5000

static struct direct_image *image_of(struct header_listener *listener)
{
    return SPDK_CONTAINEROF(listener, struct direct_image, lock.listener);
}

/* Whether it is for us to give the lock up. librbd refuses every request for that of an exclusive image. */
static bool is_ours_to_yield(const struct direct_lock *lock)
{
    return lock->by_hand && !lock->exclusive;
}

static void on_notice(struct header_listener *listener, const struct notice *notice)
{
    struct direct_image *direct = image_of(listener);

    switch (notice->type) {
    case NOTICE_HEADER_UPDATE:
        /*
         * `rbd snap create --skip-quiesce` returns once this is acknowledged, and no write may land in its snapshot
         * after that. Waiting in librbd's update callback would do as well, but all images share that one thread.
         */
        barrier_hold_notice(direct, notice);
        return;
    case NOTICE_REQUEST_LOCK:
        /* Our client may have the image open twice. A request that is wrongly taken for our own comes again. */
        if (is_ours_to_yield(&direct->lock) && !(notice->from_our_client && direct->lock.acquiring))
            direct_disturb(direct, GATE_LOCK_REQUESTED);
        break;
    case NOTICE_ACQUIRED_LOCK:
        if (!notice->from_our_client)
            direct_disturb(direct, GATE_GRANT_VOIDED);
        break;
    case NOTICE_RESIZE: /* a shrink cuts objects first and changes the header last */
        direct_header_changed(direct);
        break;
    case NOTICE_RELEASED_LOCK:
        direct_disturb(direct, GATE_GRANT_VOIDED);
        break;
    }
    header_watch_acknowledge(direct->image, notice);
}

static void on_broken_watch(struct header_listener *listener)
{
    struct direct_image *direct = image_of(listener);

    direct_disturb(direct, is_ours_to_yield(&direct->lock) ? GATE_LOCK_REQUESTED : GATE_GRANT_VOIDED);
}

void lock_init(struct direct_image *direct, bool exclusive)
{
    direct->lock.listener = (struct header_listener){on_notice, on_broken_watch};
    direct->lock.exclusive = exclusive;
    header_watch_set_listener(direct->image, &direct->lock.listener);
}

int lock_acquire(struct direct_image *direct)
{
    int rc = header_watch_ensure(direct->image);

    if (rc < 0)
        return rc;
    direct->lock.handle = rbd_image_lock_holder(direct->image);
    direct->lock.by_hand = true;
    direct->lock.acquiring = true;
    rc = exit_if_fenced(rbd_lock_acquire(direct->lock.handle, RBD_LOCK_MODE_EXCLUSIVE_TRANSIENT));
    direct->lock.acquiring = false;
    return rc == -EINVAL ? 0 : rc; /* the feature has been disabled, so no lock is needed */
}

void lock_yield(struct direct_image *direct)
{
    usleep(SHORTEST_HOLD_US);
    exit_if_fenced(rbd_lock_release(rbd_image_lock_holder(direct->image)));
}

static bool holds_lock(const struct direct_image *direct)
{
    int owner = 0;

    return exit_if_fenced(rbd_is_exclusive_lock_owner(direct->image->io_handle, &owner)) == 0 && owner;
}

/* Between a release and an acquisition librbd waits for every watcher, up to 5 s for a dead one, and writes wait too.
 */
static bool is_time_to_take_over(struct direct_image *direct)
{
    if (coarse_now_ms() < direct->lock.next_takeover_ms)
        return false;
    if (header_watchers_answer(direct->image))
        return true;
    direct->lock.next_takeover_ms = coarse_now_ms() + TAKEOVER_PAUSE_MS;
    return false;
}

/* librbd calls itself the owner while it is handing the lock over. Releasing waits for that to end. */
static bool take_lock_over_from_librbd(struct direct_image *direct)
{
    if (!holds_lock(direct) || !is_time_to_take_over(direct) || lock_acquire(direct) < 0)
        return false;
    exit_if_fenced(rbd_lock_release(rbd_image_lock_holder(direct->image)));
    return lock_acquire(direct) == 0;
}

static struct snap_context *read_snap_context(const struct rbd_image *image)
{
    char answer[8 + 4 + 8 * OSD_MAX_SNAPSHOTS];
    int length = exit_if_fenced(
        rados_exec(image->pool, image->header_object, "rbd", "get_snapcontext", NULL, 0, answer, sizeof(answer)));

    return length < 0 ? NULL : osd_decode_snap_context((struct reader){(uint8_t *)answer, length});
}

struct write_grant *lock_make_grant(struct direct_image *direct)
{
    bool librbd_decides = direct->lock.handle != direct->image->io_handle && !direct->lock.exclusive;

    if (!barrier_prepare() || (librbd_decides && !take_lock_over_from_librbd(direct)))
        return NULL;
    struct write_grant *grant = calloc(1, sizeof(*grant));
    if (!grant)
        return NULL;
    /* From the stamp on, a watch that breaks voids the grant. One that broke before is replaced here. */
    grant->stamp = ++direct->signals.disturbances;
    if (header_watch_ensure(direct->image) < 0 || !holds_lock(direct) ||
        !(grant->snaps = read_snap_context(direct->image))) {
        free(grant);
        return NULL;
    }
    grant->prepared = object_bits_create(direct->image->size_bytes, direct->layout.order);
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
