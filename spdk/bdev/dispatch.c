#include "bdev/dispatch.h"

#include "spdk/likely.h"

#include "bdev/copy.h"
#include "bdev/copy_up.h"
#include "bdev/footprint.h"
#include "bdev/room.h"
#include "rbd/engine.h"
#include "rbd/latest_map.h"
#include "rbd/promotion.h"

/* EROFS has other causes than the lock, such as a demoted journal, which no number of attempts would cure. */
#define MAX_LOCK_ATTEMPTS 100

static void send_to_librbd(struct rbd_io *io);

static struct rbd_io *io_of(struct rbd_request *request)
{
    return SPDK_CONTAINEROF(request, struct rbd_io, request);
}

static void librbd_done(struct rbd_request *request)
{
    struct rbd_io *io = io_of(request);

    if (io->lane->direct && rbd_changes_data(request->operation))
        direct_after_change(io->lane->direct, request, io->change_stamp);
    /* On a clone, one piece may need room while the next would make some. */
    if (request->operation == RBD_ZERO && rbd_found_no_room(request->result)) {
        io->piece_refused = true;
        request->result = 0;
    }
    if (request->operation == RBD_ZERO && request->result == 0 &&
        request->offset + request->length < io->dispatched_end) {
        request->offset += request->length;
        io->lock_attempts = 0;
        send_to_librbd(io);
    } else {
        io->dispatched(io, request->result == 0 && io->piece_refused ? -ENOSPC : request->result);
    }
}

static void resume_after_wait(struct rbd_request *request)
{
    if (request->result < 0)
        io_of(request)->dispatched(io_of(request), request->result);
    else
        send_to_librbd(io_of(request));
}

static void librbd_answered(struct rbd_request *request)
{
    struct rbd_io *io = io_of(request);
    struct direct_lane *direct = io->lane->direct;

    footprint_return(io);
    copy_up_note_answer(io->lane->rbd, request);
    if (spdk_unlikely(request->copy_up_at != NO_COPY_UP) && request->result == 0)
        return send_to_librbd(io);
    if (spdk_unlikely(request->result == -EROFS) && io->lock_attempts++ < MAX_LOCK_ATTEMPTS) {
        request->done = resume_after_wait;
        if (io->lane->rbd->image.is_secondary)
            return promotion_look(&io->lane->rbd->image, request);
        if (direct && direct_await_lock(direct, request))
            return;
    }
    request->done = librbd_done;
    if (!direct || !rbd_changes_data(request->operation) || !direct_await_barrier(direct, request))
        librbd_done(request);
}

/* Why the request must not go to librbd now, or 0. */
static int hindrance(struct rbd_io *io)
{
    if (!io->lane->rbd->admission.serving)
        return -EWITHDRAWN;
    return room_is_lacking(io->lane->rbd, &io->request) ? -ENOSPC : 0;
}

static void submit_to_librbd(struct rbd_io *io)
{
    struct rbd_request *request = &io->request;
    struct rbd_bdev *rbd = io->lane->rbd;

    if (io->lane->direct && rbd_changes_data(request->operation))
        io->change_stamp = direct_before_change(io->lane->direct, request);
    request->copy_up_at = copy_up_next(rbd, request);
    request->done = librbd_answered;
    if (spdk_unlikely(request->operation == RBD_SURVEY))
        copy_survey(io);
    else
        LIBRBD_ENGINE.submit(&rbd->image, request);
}

static void resume_with_share(struct rbd_request *request)
{
    struct rbd_io *io = io_of(request);
    int hindered = request->result ?: hindrance(io);

    if (!hindered)
        return submit_to_librbd(io);
    footprint_return(io);
    io->dispatched(io, hindered);
}

static void send_to_librbd(struct rbd_io *io)
{
    struct rbd_request *request = &io->request;
    int hindered = hindrance(io);

    if (spdk_unlikely(hindered))
        return io->dispatched(io, hindered);
    if (request->operation == RBD_ZERO)
        request->length = footprint_zeroing_piece(io->lane->rbd, request, io->dispatched_end - request->offset);
    request->result = 0;
    request->done = resume_with_share;
    if (footprint_take(io))
        submit_to_librbd(io);
}

static void fall_back(struct rbd_io *io, enum reason reason)
{
    if (reason == REASON_WITHDRAWN)
        return io->dispatched(io, -EWITHDRAWN);
    rbd_bdev_count(io->lane->rbd, reason);
    counter_add(&io->lane->counters.librbd_ios, 1);
    io->lock_attempts = 0;
    io->piece_refused = false;
    if (spdk_likely(!io->request.voided_by_map))
        return send_to_librbd(io);
    /* librbd's copy then carries that map's epoch, so no OSD takes it and the old one afterwards. */
    io->request.done = resume_after_wait;
    await_latest_map(&io->lane->rbd->image, &io->request);
}

static void direct_answered(struct rbd_request *request)
{
    struct rbd_io *io = io_of(request);

    if (spdk_unlikely(request->resent))
        rbd_bdev_count(io->lane->rbd, REASON_RESENT);
    if (spdk_unlikely(request->declined))
        return fall_back(io, request->declined);
    counter_add(&io->lane->counters.direct_ios, 1);
    if (io->lane->rbd->image.is_clone)
        copy_up_note_answer(io->lane->rbd, request);
    io->dispatched(io, request->result);
}

void dispatch(struct rbd_io *io, void (*done)(struct rbd_io *io, int result))
{
    lane_note_sent(io);
    io->dispatched = done;
    io->dispatched_end = io->request.offset + io->request.length;
    io->request.done = direct_answered;
    io->request.copy_up_at = NO_COPY_UP;
    enum reason declined =
        io->lane->direct ? DIRECT_ENGINE.submit(io->lane->direct, &io->request) : REASON_IMAGE_EXCLUDED;
    if (declined)
        fall_back(io, declined);
}

void dispatch_recall(struct lane *lane)
{
    if (lane->direct)
        DIRECT_ENGINE.recall(lane->direct);
    footprint_recall(lane);
    LIBRBD_ENGINE.recall(&lane->rbd->image);
}
