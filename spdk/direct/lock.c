#include "direct/lock.h"

#include "spdk/util.h"

#include "direct/barrier.h"
#include "rbd/fenced.h"
#include "rbd/handover.h"
#include "util/clock.h"

/* Lets the requests that waited for the lock reach librbd, so that two writers take turns and both get on. */
#define SHORTEST_HOLD_US 10000
#define TAKEOVER_PAUSE_MS 5000
/* After we have given the lock up, or found it taken: time for whoever wants it. */
#define UNASKED_PAUSE_MS 1000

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
    case NOTICE_REBUILD_OBJECT_MAP:
        direct->loader.distrusts_map = true;
        direct_disturb(direct, GATE_GRANT_VOIDED);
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

void lock_init(struct direct_image *direct, bool exclusive, bool read_only)
{
    direct->lock.listener = (struct header_listener){on_notice, on_broken_watch};
    direct->lock.exclusive = exclusive;
    direct->lock.read_only = read_only;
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
    direct->lock.next_unasked_ms = coarse_now_ms() + UNASKED_PAUSE_MS;
}

bool lock_may_be_taken_unasked(const struct direct_image *direct)
{
    return !direct->lock.read_only && coarse_now_ms() >= direct->lock.next_unasked_ms;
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
    if (!is_time_to_take_over(direct) || lock_acquire(direct) < 0)
        return false;
    exit_if_fenced(rbd_lock_release(rbd_image_lock_holder(direct->image)));
    return lock_acquire(direct) == 0;
}

/* Reads never take the lock from another client. */
static bool is_free_to_take(struct direct_image *direct)
{
    rbd_lock_mode_t mode;
    char *owner;
    size_t room = 0;

    if (!lock_may_be_taken_unasked(direct))
        return false;
    if (exit_if_fenced(rbd_lock_get_owners(direct->image->io_handle, &mode, &owner, &room)) == -ENOENT)
        return true;
    direct->lock.next_unasked_ms = coarse_now_ms() + UNASKED_PAUSE_MS;
    return false;
}

static bool hold_by_hand(struct direct_image *direct)
{
    bool held = holds_lock(direct);

    if (direct->lock.exclusive || (!held && !is_free_to_take(direct)))
        return held;
    if (direct->lock.handle != direct->image->io_handle)
        return take_lock_over_from_librbd(direct);
    return held || lock_acquire(direct) == 0;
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
    if (!barrier_prepare() || !hold_by_hand(direct))
        return NULL;
    struct write_grant *grant = calloc(1, sizeof(*grant));
    if (!grant)
        return NULL;
    /* From the stamp on, a watch that breaks voids the grant. One that broke before is replaced here. */
    grant->stamp = ++direct->signals.disturbances;
    if (header_watch_ensure(direct->image) < 0 || !holds_lock(direct) ||
        !(grant->snaps = read_snap_context(direct->image)) ||
        !(grant->objects = object_table_create((direct->published.view->size_bytes >> direct->layout.order) + 1))) {
        free_grant(grant);
        return NULL;
    }
    return grant;
}

void free_grant(struct write_grant *grant)
{
    if (grant) {
        free(grant->snaps);
        object_table_put(grant->objects);
    }
    free(grant);
}
