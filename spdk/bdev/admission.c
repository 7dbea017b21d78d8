#include "bdev/admission.h"

#include "spdk/likely.h"

#include "bdev/command.h"
#include "bdev/copy.h"
#include "bdev/dispatch.h"
#include "bdev/room.h"
#include "rbd/lease.h"
#include "rbd/presence.h"
#include "util/clock.h"

/* Waiting commands are looked at no more often than this, so that they go in batches. */
#define ALARM_SPACING_NS NS_PER_MS

static __thread uint64_t t_waiting;

static void proceed(struct rbd_io *io);

static enum direction direction_of(const struct rbd_io *io)
{
    return io->request.operation == RBD_READ ? DIRECTION_READ : DIRECTION_WRITE;
}

static struct rbd_io_list *list_of(struct rbd_io *io)
{
    if (io->waits == WAITS_FOR_PROOF)
        return &io->lane->reactor->awaiting_proof;
    return io->waits == WAITS_FOR_LIMIT ? &io->lane->throttled[direction_of(io)] : &io->lane->waiting;
}

/* Commands book in rising order, but for a copy, which also books under its source's limits. */
static void insert_by_start(struct rbd_io_list *throttled, struct rbd_io *io)
{
    struct rbd_io *earlier = TAILQ_LAST(throttled, rbd_io_list);

    while (earlier && earlier->request.operation == RBD_COPY && earlier->start_ns > io->start_ns)
        earlier = TAILQ_PREV(earlier, rbd_io_list, entry);
    if (earlier)
        TAILQ_INSERT_AFTER(throttled, earlier, io, entry);
    else
        TAILQ_INSERT_HEAD(throttled, io, entry);
}

static void begin_wait(struct rbd_io *io, typeof(io->waits) waits)
{
    assert(io->waits == WAITS_FOR_NOTHING);
    io->waits = waits;
    if (waits == WAITS_FOR_LIMIT)
        insert_by_start(list_of(io), io);
    else
        TAILQ_INSERT_TAIL(list_of(io), io, entry);
    counter_add(&io->lane->counters.waiting, 1);
    t_waiting++;
}

static void end_wait(struct rbd_io *io)
{
    assert(io->waits != WAITS_FOR_NOTHING);
    if (io->waits == WAITS_FOR_ROOM)
        room_end_wait(io);
    TAILQ_REMOVE(list_of(io), io, entry);
    io->waits = WAITS_FOR_NOTHING;
    counter_add(&io->lane->counters.waiting, -1);
    t_waiting--;
}

/* Visits those that are in the list now. A visit may end the command's wait, or begin a new one. */
static void visit_waiting(struct rbd_io_list *list, void (*visit)(struct rbd_io *io))
{
    struct rbd_io *last = TAILQ_LAST(list, rbd_io_list), *next;

    for (struct rbd_io *io = TAILQ_FIRST(list); io; io = next) {
        next = io == last ? NULL : TAILQ_NEXT(io, entry);
        visit(io);
    }
}

static void finish(struct rbd_io *io, int result)
{
    assert(io->lane->owner == spdk_get_thread());
    order_leave(&io->lane->rbd->admission.order, &io->claim);
    if (spdk_unlikely(io->request.copied != NULL))
        free(io->request.copied);
    lane_note_answer(io->lane);
    command_answer(io, result);
}

static int unavailability(const struct rbd_bdev *rbd)
{
    if (!rbd->admission.serving)
        return -EWITHDRAWN;
    return rbd->image.gone ? -ENOENT : 0;
}

static int refusal(const struct rbd_io *io)
{
    const struct rbd_bdev *rbd = io->lane->rbd;
    int unavailable = unavailability(rbd);

    if (unavailable)
        return unavailable;
    if (rbd->spec.read_only && rbd_changes_data(io->request.operation))
        return -EROFS;
    /* librbd would cut short a write that runs past the end of a shrunk image, and report success. */
    return spdk_max(io->claim.changed.end, io->claim.read.end) > rbd->image.size_bytes ? -ERANGE : 0;
}

/* Of the command, unless it is a copy with more to do. */
static void end_step(struct rbd_io *io, int result)
{
    if (spdk_unlikely(io->copy != NULL)) {
        copy_drop_source(io);
        if (result == 0 && copy_advance(io) && (result = refusal(io)) == 0)
            return proceed(io);
    }
    finish(io, result);
}

static bool images_are_present(struct rbd_io *io)
{
    return presence_is_known(&io->lane->rbd->image) && (!io->request.source || presence_is_known(io->request.source));
}

/* Either proof that comes later also vouches for the time of the answer. */
static bool is_proven(struct rbd_io *io)
{
    return (!io->request.needs_lease || lease_is_valid()) && (!io->request.needs_presence || images_are_present(io));
}

static void await_proof(struct rbd_io *io)
{
    begin_wait(io, WAITS_FOR_PROOF);
    alarm_set(io->lane->reactor->alarm, now_ns() + ALARM_SPACING_NS);
}

static void look_for_proof(struct rbd_io *io)
{
    int unavailable = io->request.source && io->request.source->gone ? -ESOURCE : unavailability(io->lane->rbd);
    bool proven = is_proven(io);

    if (proven || unavailable) {
        end_wait(io);
        end_step(io, proven ? io->request.result : unavailable);
    }
}

static void await_room(struct rbd_io *io)
{
    int unavailable = unavailability(io->lane->rbd);

    if (io->copy) {
        /* What it has read is unproven, and no share counts it. */
        free(io->request.copied);
        io->request.copied = NULL;
        copy_drop_source(io);
    }
    if (unavailable)
        return finish(io, unavailable);
    begin_wait(io, WAITS_FOR_ROOM);
    room_await(io);
}

static void give_way(struct rbd_io *io)
{
    end_wait(io);
    finish(io, -EGAVEWAY);
}

static void dispatched(struct rbd_io *io, int result)
{
    lane_note_returned(io);
    if (spdk_unlikely(rbd_found_no_room(result)) && rbd_changes_data(io->request.operation))
        return await_room(io);
    io->request.result = result;
    if (spdk_likely(is_proven(io)))
        end_step(io, result);
    else
        await_proof(io);
}

static void start(struct rbd_io *io)
{
    int refused = spdk_unlikely(io->copy != NULL) ? copy_take_source(io) : 0;

    if (refused)
        finish(io, refused);
    else
        dispatch(io, dispatched);
}

/* Returns when the command may start. A copy, or each piece of a long one, is a read of its source and a write. */
static uint64_t book(struct rbd_io *io, uint64_t now)
{
    uint64_t bytes = io->request.length;
    uint64_t start_ns = limits_book(&io->lane->rbd->admission.limits, direction_of(io), bytes, now);

    if (io->request.operation != RBD_COPY)
        return start_ns;
    struct rbd_bdev *source = io->copy ? copy_find_source(io) : io->lane->rbd;
    uint64_t read_ns = source ? limits_book(&source->admission.limits, DIRECTION_READ, bytes, now) : 0;
    return spdk_max(start_ns, read_ns);
}

static bool may_be_limited(const struct rbd_io *io)
{
    enum rbd_operation operation = io->request.operation;

    if (spdk_likely(operation == RBD_READ || operation == RBD_WRITE))
        return io->lane->rbd->admission.limits.any;
    return operation == RBD_COPY;
}

static bool throttle(struct rbd_io *io)
{
    struct lane *lane = io->lane;
    uint64_t now = now_ns();

    io->start_ns = book(io, now);
    if (io->start_ns <= now)
        return false;
    begin_wait(io, WAITS_FOR_LIMIT);
    if (!lane->is_throttled)
        LIST_INSERT_HEAD(&lane->reactor->throttled_lanes, lane, throttled_entry);
    lane->is_throttled = true;
    alarm_set(lane->reactor->alarm, spdk_max(io->start_ns, now + ALARM_SPACING_NS));
    return true;
}

/* For a command that has its turn, and has just been checked for a refusal. */
static void proceed(struct rbd_io *io)
{
    struct admission *admission = &io->lane->rbd->admission;

    if (spdk_unlikely(io->copy != NULL))
        copy_choose_step(io);
    if (spdk_unlikely(admission->holds))
        begin_wait(io, WAITS_FOR_RELEASE);
    else if (spdk_likely(!may_be_limited(io)) || !throttle(io))
        start(io);
}

/* Ends the command's wait, and the command too if it is now refused. */
static bool passes_after_wait(struct rbd_io *io)
{
    int refused = refusal(io);

    end_wait(io);
    if (refused)
        finish(io, refused);
    return !refused;
}

static void resume(struct rbd_io *io)
{
    if (passes_after_wait(io))
        proceed(io);
}

static void take_turn(struct rbd_request *request)
{
    resume(SPDK_CONTAINEROF(request, struct rbd_io, request));
}

static void turn_came(struct claim *claim)
{
    rbd_request_send_home(&SPDK_CONTAINEROF(claim, struct rbd_io, claim)->request);
}

static void answer_unadmitted(struct rbd_request *request)
{
    command_answer(SPDK_CONTAINEROF(request, struct rbd_io, request), request->result);
}

/* SPDK would defer an answer in its ring of messages, which a burst of deallocations can overflow. It aborts then. */
static void turn_away(struct rbd_io *io, int result)
{
    io->request.result = result;
    io->request.done = answer_unadmitted;
    rbd_request_send_home(&io->request);
}

static void admit(struct rbd_io *io)
{
    command_parse(io);
    int refused = refusal(io);
    if (spdk_unlikely(refused || io->request.length == 0))
        return turn_away(io, refused);
    io->lane->admitted++;
    io->waits = WAITS_FOR_NOTHING;
    atomic_init(&io->hinders_deallocation, false);
    io->request.done = take_turn;
    io->claim.turn_came = turn_came;
    switch (order_enter(&io->lane->rbd->admission.order, &io->claim)) {
    case ORDER_NOW:
        return proceed(io);
    case ORDER_LATER:
        if (io->request.operation == RBD_ZERO)
            room_clear_way(io);
        return begin_wait(io, WAITS_FOR_TURN);
    case ORDER_NO_MEMORY:
        return finish(io, -ENOMEM);
    }
}

/* Returns when the next one is due, or UINT64_MAX. */
static uint64_t start_due_commands(struct rbd_io_list *throttled, uint64_t now)
{
    struct rbd_io *io;

    while ((io = TAILQ_FIRST(throttled)) && io->start_ns <= now) {
        if (io->lane->rbd->admission.holds)
            resume(io);
        else if (passes_after_wait(io))
            start(io);
    }
    return io ? io->start_ns : UINT64_MAX;
}

static void on_alarm(void *arg)
{
    struct reactor *reactor = arg;
    struct lane *lane, *next;
    uint64_t now = now_ns();

    visit_waiting(&reactor->awaiting_proof, look_for_proof);
    uint64_t next_ns = TAILQ_EMPTY(&reactor->awaiting_proof) ? UINT64_MAX : now;
    LIST_FOREACH_SAFE (lane, &reactor->throttled_lanes, throttled_entry, next) {
        for (int direction = 0; direction < DIRECTION_COUNT; direction++) {
            uint64_t due_ns = start_due_commands(&lane->throttled[direction], now);

            next_ns = spdk_min(next_ns, due_ns);
        }
        lane->is_throttled =
            !TAILQ_EMPTY(&lane->throttled[DIRECTION_READ]) || !TAILQ_EMPTY(&lane->throttled[DIRECTION_WRITE]);
        if (!lane->is_throttled)
            LIST_REMOVE(lane, throttled_entry);
    }
    if (next_ns != UINT64_MAX)
        alarm_set(reactor->alarm, spdk_max(next_ns, now + ALARM_SPACING_NS));
}

static void review(struct rbd_io *io)
{
    if (io->waits != WAITS_FOR_TURN) {
        resume(io);
        return;
    }
    int refused = refusal(io);
    /* Otherwise its turn has come, and it is refused when the letter arrives. */
    if (refused && order_stop_waiting(&io->claim)) {
        end_wait(io);
        finish(io, refused);
    }
}

static void review_lane(struct lane *lane)
{
    for (int direction = 0; direction < DIRECTION_COUNT; direction++)
        visit_waiting(&lane->throttled[direction], review);
    visit_waiting(&lane->waiting, review);
    if (!lane->rbd->admission.serving)
        dispatch_recall(lane);
}

/* Shows the waiting commands what has changed. */
static void review_all(struct rbd_bdev *rbd)
{
    assert(spdk_thread_is_app_thread(NULL));
    limits_cancel_bookings(&rbd->admission.limits, now_ns());
    lanes_visit(rbd, review_lane);
}

void admission_hold(struct rbd_bdev *rbd)
{
    rbd->admission.holds++;
}

void admission_release(struct rbd_bdev *rbd)
{
    if (--rbd->admission.holds == 0)
        review_all(rbd);
}

void admission_set_serving(struct rbd_bdev *rbd, bool serving)
{
    rbd->admission.serving = serving;
    if (!serving) {
        rbd->admission.withdrawn_ns = now_ns();
        review_all(rbd);
    }
}

void admission_set_limits(struct rbd_bdev *rbd, const uint64_t per_second[LIMIT_COUNT], uint64_t burst_ns)
{
    limits_set(&rbd->admission.limits, per_second, burst_ns);
    review_all(rbd);
}

void admission_note_limits(struct rbd_bdev *rbd)
{
    limits_refresh(&rbd->admission.limits);
    review_all(rbd);
}

void admission_orphan_changes(struct rbd_bdev *rbd)
{
    order_orphan_all(&rbd->admission.order);
}

uint64_t admission_waiting_here(void)
{
    return t_waiting;
}

struct reset {
    struct drain drain;
    struct rbd_io *io;
};

static void reset_drained(struct drain *drain)
{
    struct reset *reset = SPDK_CONTAINEROF(drain, struct reset, drain);

    command_answer(reset->io, 0);
    free(reset);
}

/* Ceph cannot call a request back, so a reset waits for all of them. SPDK holds new ones off meanwhile. */
static void start_reset(struct rbd_io *io)
{
    struct reset *reset = malloc(sizeof(*reset));

    if (!reset)
        return command_answer(io, -ENOMEM);
    *reset = (struct reset){.drain.done = reset_drained, .io = io};
    lanes_wait_until_empty(io->lane->rbd, &reset->drain);
}

static void buffer_ready(struct spdk_io_channel *channel, struct spdk_bdev_io *bdev_io, bool success)
{
    struct rbd_io *io = (struct rbd_io *)bdev_io->driver_ctx;

    if (success)
        admit(io);
    else
        command_answer(io, -ENOMEM);
}

void admission_submit(struct spdk_io_channel *channel, struct spdk_bdev_io *bdev_io)
{
    struct rbd_io *io = (struct rbd_io *)bdev_io->driver_ctx;

    io->lane = spdk_io_channel_get_ctx(channel);
    if (spdk_unlikely(bdev_io->type == SPDK_BDEV_IO_TYPE_RESET))
        start_reset(io);
    else if (spdk_unlikely(bdev_io->type == SPDK_BDEV_IO_TYPE_FLUSH))
        command_answer(io, unavailability(io->lane->rbd)); /* every acknowledged write is already on the OSDs */
    else if (bdev_io->type == SPDK_BDEV_IO_TYPE_READ && spdk_unlikely(!bdev_io->u.bdev.iovs[0].iov_base))
        spdk_bdev_io_get_buf(bdev_io, buffer_ready, bdev_io->u.bdev.num_blocks * bdev_io->bdev->blocklen);
    else
        admit(io);
}

int admission_init(void)
{
    lanes_init(on_alarm);
    return room_init(resume, give_way);
}

void admission_fini(void)
{
    room_fini();
    lanes_fini();
}
