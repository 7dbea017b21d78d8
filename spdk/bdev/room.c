#include "bdev/room.h"

#include "rbd/fenced.h"
#include "util/clock.h"

#define LOOK_PERIOD_NS (50 * NS_PER_MS)
#define RETRIES_PER_LOOK 32 /* on each lane */

static void (*g_retry)(struct rbd_io *io), (*g_give_way)(struct rbd_io *io);
/* The app thread's: the bdevs that have commands waiting for room. It holds a reference to each. */
static LIST_HEAD(, room) g_watched;
static struct alarm *g_alarm;

static struct rbd_bdev *bdev_of(struct room *room)
{
    return SPDK_CONTAINEROF(room, struct rbd_bdev, admission.room);
}

static bool pool_is_full(const struct rbd_bdev *rbd)
{
    return ceph_fullness_changes(rbd->image.fullness) % 2 == 1;
}

/*
 * An OSD must not learn of room between a copy-up and the change behind it: see copy_up() in rbd/engine.c. No OSD is
 * behind the map that a call carries, so a clone is written only once librbd has the map that made room.
 */
static bool librbd_may_lag(const struct rbd_bdev *rbd)
{
    return rbd->image.is_clone && rbd->admission.room.known_to_librbd != ceph_fullness_changes(rbd->image.fullness);
}

static bool has_room(const struct rbd_bdev *rbd)
{
    return !pool_is_full(rbd) && !librbd_may_lag(rbd);
}

bool room_is_lacking(struct rbd_bdev *rbd, const struct rbd_request *request)
{
    /* librbd zeroes an encrypted image by writing to it. */
    bool frees = request->operation == RBD_ZERO && rbd->image.full_try && !rbd->image.spec.encryption.count;

    return rbd_changes_data(request->operation) && !frees && !has_room(rbd);
}

static bool must_give_way(struct rbd_io *io)
{
    struct admission *admission = &io->lane->rbd->admission;

    return io->hinders_deallocation || admission->room.acquires > 0 ||
           io->claim.generation < admission->order.generation;
}

static void look_at_lane(struct lane *lane)
{
    unsigned retries = has_room(lane->rbd) ? RETRIES_PER_LOOK : 0;
    struct rbd_io *last = TAILQ_LAST(&lane->waiting, rbd_io_list), *next;

    for (struct rbd_io *io = TAILQ_FIRST(&lane->waiting); io; io = next) {
        next = io == last ? NULL : TAILQ_NEXT(io, entry);
        if (io->waits == WAITS_FOR_ROOM && retries > 0) {
            retries--;
            g_retry(io);
        } else if (!pool_is_full(lane->rbd) || !rbd_changes_data(io->request.operation) || !must_give_way(io)) {
            continue;
        } else if (io->waits == WAITS_FOR_ROOM || (io->waits == WAITS_FOR_TURN && order_stop_waiting(&io->claim))) {
            g_give_way(io);
        }
    }
}

static int fetch_map(struct job *job)
{
    struct room *room = SPDK_CONTAINEROF(job, struct room, map_job);
    struct rbd_image *image = &bdev_of(room)->image;
    uint32_t changes = ceph_fullness_changes(image->fullness);

    if (exit_if_fenced(rados_wait_for_latest_osdmap(image->client->rados)) == 0)
        room->known_to_librbd = changes;
    return 0;
}

static void map_fetched(struct job *job)
{
    struct room *room = SPDK_CONTAINEROF(job, struct room, map_job);

    room->fetching_map = false;
    rbd_image_put(&bdev_of(room)->image);
}

static void look_at_bdev(struct rbd_bdev *rbd)
{
    struct room *room = &rbd->admission.room;
    uint64_t generation = rbd->admission.order.generation;

    if (!pool_is_full(rbd) && librbd_may_lag(rbd) && !room->fetching_map) {
        room->fetching_map = true;
        rbd_image_get(&rbd->image);
        room->map_job = (struct job){.run = fetch_map, .done = map_fetched, .cpus = rbd->image.client->cpus};
        job_start(&room->map_job);
    }
    /* A pool may stay full for days, so the reactors are not disturbed without a cause. */
    if (atomic_exchange(&room->stirred, false) || has_room(rbd) || room->acquires > 0 ||
        generation != room->seen_generation)
        lanes_visit(rbd, look_at_lane);
    room->seen_generation = generation;
}

/* Clears the flag first, so that a command which begins to wait meanwhile either is seen here or posts the letter. */
static bool stop_watching(struct room *room)
{
    if (room->waiting > 0)
        return false;
    room->watched = false;
    return room->waiting == 0 || atomic_exchange(&room->watched, true);
}

static void look(void *unused)
{
    struct room *room, *next;

    LIST_FOREACH_SAFE (room, &g_watched, entry, next) {
        if (stop_watching(room)) {
            LIST_REMOVE(room, entry);
            rbd_image_put(&bdev_of(room)->image);
        } else {
            look_at_bdev(bdev_of(room));
        }
    }
    if (!LIST_EMPTY(&g_watched))
        alarm_set(g_alarm, now_ns() + LOOK_PERIOD_NS);
}

static void start_watching(struct letter *letter)
{
    LIST_INSERT_HEAD(&g_watched, SPDK_CONTAINEROF(letter, struct room, letter), entry);
    alarm_set(g_alarm, now_ns() + LOOK_PERIOD_NS);
}

void room_await(struct rbd_io *io)
{
    struct rbd_bdev *rbd = io->lane->rbd;
    struct room *room = &rbd->admission.room;
    struct rbd_request *request = &io->request;

    request->offset = io->claim.changed.start;
    request->length = io->claim.changed.end - io->claim.changed.start;
    request->declined = REASON_NONE;
    request->resent = request->voided_by_map = request->needs_lease = false;
    rbd_bdev_count(rbd, REASON_NO_SPACE);
    room->waiting++;
    room->stirred = true;
    if (!atomic_exchange(&room->watched, true)) {
        rbd_image_get(&rbd->image);
        room->letter.deliver = start_watching;
        post_to_app_thread(&room->letter);
    }
}

static uint64_t bytes_of(const struct claim *claim)
{
    return claim->changed.end - claim->changed.start;
}

static void mark_hindrance(struct claim *earlier, const struct claim *deallocation)
{
    struct rbd_io *io = SPDK_CONTAINEROF(earlier, struct rbd_io, claim);

    /* Of two deallocations, only the shorter gives way, or they would take turns at it for ever. */
    if (io->copy || io->request.operation != RBD_ZERO || bytes_of(earlier) < bytes_of(deallocation))
        io->hinders_deallocation = true;
}

void room_clear_way(struct rbd_io *io)
{
    struct admission *admission = &io->lane->rbd->admission;

    order_visit_blockers(&admission->order, &io->claim, mark_hindrance);
    admission->room.stirred = true;
}

void room_note_acquire(struct rbd_bdev *rbd, int change)
{
    rbd->admission.room.acquires += change;
}

int room_init(void (*retry)(struct rbd_io *io), void (*give_way)(struct rbd_io *io))
{
    g_retry = retry;
    g_give_way = give_way;
    g_alarm = alarm_open(look, NULL);
    return g_alarm ? 0 : -ENOMEM;
}

void room_fini(void)
{
    if (g_alarm)
        alarm_close(g_alarm);
}
