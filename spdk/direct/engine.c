/* A reactor's part: sends what may go direct, declines the rest, and learns from what librbd does. */
#include "spdk/likely.h"
#include "spdk/util.h"

#include "direct/barrier.h"
#include "direct/lane.h"
#include "util/clock.h"

#define MAX_PIECES 2
/* librbd keeps an image's access and modification times, to the minute, so it has to see a request that often. */
#define LIBRBD_VISIT_MS 60000

/* A request's part in one object. */
struct piece {
    struct osd_request osd;
    struct rbd_request *request;
};

struct progress {
    struct direct_lane *lane;
    unsigned pending;
    bool had_parent; /* when it was sent */
    struct piece pieces[MAX_PIECES];
};

_Static_assert(sizeof(struct progress) <= ENGINE_STATE_BYTES, "it is kept in the request");

static struct progress *progress_of(struct rbd_request *request)
{
    return (struct progress *)request->engine_state;
}

static uint64_t first_object(const struct direct_image *direct, const struct rbd_request *request)
{
    return request->offset >> direct->layout.order;
}

static uint64_t last_object(const struct direct_image *direct, const struct rbd_request *request)
{
    return (request->offset + request->length - 1) >> direct->layout.order;
}

static bool is_current(const struct direct_image *direct, const struct direct_view *view)
{
    return view->header_changes == direct->signals.header_changes;
}

/* Returns whether the missing object reads as zeros. A flatten may have ended since the OSD looked. */
static bool read_absent_object(struct rbd_request *request, const struct osd_call *call)
{
    struct direct_image *direct = progress_of(request)->lane->direct;
    const struct direct_view *view = direct->published.view;

    /* With the lock, librbd answers from its object map. For a clone it goes to the parent. */
    if (view->has_parent || valid_grant(direct))
        object_bits_assign(&direct->published.absent, call->object, call->object, true);
    if (progress_of(request)->had_parent || view->has_parent || view->obstacle || !is_current(direct, view))
        return false;
    span_zero(call->data);
    request->needs_presence = true;
    return true;
}

static enum reason judge_answer(struct rbd_request *request, const struct osd_request *osd)
{
    switch (-osd->result) {
    case 0:
        return osd->unanswered;
    case ENOENT:
        return request->operation == RBD_READ && read_absent_object(request, &osd->call) ? REASON_NONE
                                                                                         : REASON_ABSENT_OBJECT;
    case EOLDSNAPC:
        return REASON_NEW_SNAPSHOT;
    default:
        return REASON_OSD_ERROR;
    }
}

static void piece_done(struct osd_request *osd)
{
    struct rbd_request *request = SPDK_CONTAINEROF(osd, struct piece, osd)->request;
    struct progress *progress = progress_of(request);
    enum reason trouble = judge_answer(request, osd);

    if (spdk_unlikely(trouble))
        request->declined = trouble;
    request->voided_by_map |= request->operation == RBD_WRITE && osd->unanswered && osd->exposed.epoch;
    request->resent |= osd->envelope.attempt > 0;
    if (--progress->pending > 0)
        return;
    if (request->operation == RBD_WRITE)
        lane_end_write(progress->lane);
    request->result = 0;
    request->done(request);
}

static void describe_read(struct osd_call *call, uint32_t offset)
{
    call->access = OSD_READS;
    call->op_count = 1;
    call->ops[0] = (struct osd_op){OSD_OP_READ, offset, call->data.length};
}

static void describe_write(struct osd_call *call, uint32_t offset, const struct write_grant *grant)
{
    call->access = OSD_WRITES;
    call->snaps = grant->snaps;
    call->op_count = 2;
    call->ops[0] = (struct osd_op){OSD_OP_ASSERT_EXISTS}; /* only librbd may create an object */
    call->ops[1] = (struct osd_op){OSD_OP_WRITE, offset, call->data.length};
}

/* If a later piece cannot go, the request is declined once the earlier ones are answered. */
static enum reason send_pieces(struct direct_lane *lane, struct rbd_request *request, const struct write_grant *grant)
{
    const struct direct_layout *layout = &lane->direct->layout;
    struct progress *progress = progress_of(request);
    uint64_t object_bytes = UINT64_C(1) << layout->order;

    for (uint64_t sent = 0; sent < request->length && !request->declined;) {
        struct piece *piece = &progress->pieces[progress->pending];
        struct osd_call *call = &piece->osd.call;
        uint64_t offset = (request->offset + sent) & (object_bytes - 1);

        call->objects = &layout->objects;
        call->object = (request->offset + sent) >> layout->order;
        call->data = (struct span){request->data.iovs, sent, spdk_min(request->length - sent, object_bytes - offset)};
        /* The host's data digest is the CRC that the OSD checks, so the data is guarded all the way. */
        call->data_crc = call->data.length == request->length ? request->data_crc : NULL;
        if (request->operation == RBD_WRITE)
            describe_write(call, offset, grant);
        else
            describe_read(call, offset);
        piece->request = request;
        piece->osd.done = piece_done;
        request->declined = osd_submit(lane->sender, &piece->osd);
        if (!request->declined)
            progress->pending++;
        sent += call->data.length;
    }
    return progress->pending > 0 ? REASON_NONE : request->declined;
}

static bool is_librbds_turn(struct direct_lane *lane, enum rbd_operation operation)
{
    uint64_t *next_ms = operation == RBD_WRITE ? &lane->next_librbd_write_ms : &lane->next_librbd_read_ms;
    uint64_t now = coarse_now_ms();

    if (spdk_likely(now < *next_ms))
        return false;
    bool first = *next_ms == 0;
    *next_ms = now + LIBRBD_VISIT_MS;
    return !first;
}

static enum reason objection(const struct direct_image *direct, const struct direct_view *view,
                             const struct write_grant *grant, const struct rbd_request *request)
{
    const struct object_bits *absent = &direct->published.absent;
    uint64_t first = first_object(direct, request), last = last_object(direct, request);

    if (request->operation != RBD_READ && request->operation != RBD_WRITE)
        return REASON_OPERATION;
    if (view->obstacle || (request->operation == RBD_WRITE && view->write_obstacle))
        return REASON_IMAGE_EXCLUDED;
    if (!is_current(direct, view) || request->offset + request->length > view->size_bytes)
        return REASON_HEADER_CHANGED;
    if (last - first >= MAX_PIECES)
        return REASON_MANY_OBJECTS;
    if (request->operation == RBD_READ)
        return object_bits_test(absent, first) || object_bits_test(absent, last) ? REASON_ABSENT_OBJECT : REASON_NONE;
    if (!grant)
        return direct->published.grant_failed ? REASON_GRANT_FAILED : REASON_NO_GRANT;
    bool prepared = object_bits_test(&grant->prepared, first) && object_bits_test(&grant->prepared, last);
    return prepared ? REASON_NONE : REASON_FIRST_WRITE;
}

static enum reason submit(void *context, struct rbd_request *request)
{
    struct direct_lane *lane = context;
    struct direct_image *direct = lane->direct;
    const struct direct_view *view = direct->published.view;
    const struct write_grant *grant = request->operation == RBD_WRITE ? valid_grant(direct) : NULL;
    struct progress *progress = progress_of(request);
    enum reason declined = objection(direct, view, grant, request);

    assert(lane->owner == spdk_get_thread() && !request->declined);
    if (declined)
        return declined;
    if (is_librbds_turn(lane, request->operation))
        return REASON_TIMESTAMPS;
    if (spdk_unlikely(!lane->sender) && !lane_sender(lane, view->session))
        return REASON_NO_RESOURCES;
    progress->lane = lane;
    progress->pending = 0;
    progress->had_parent = view->has_parent;
    if ((declined = send_pieces(lane, request, grant)))
        return declined;
    if (request->operation == RBD_WRITE) {
        lane->writes++;
        /* A read may have overtaken the object's first write. */
        object_bits_assign(&direct->published.absent, first_object(direct, request), last_object(direct, request),
                           false);
    }
    return REASON_NONE;
}

static void recall(void *context)
{
    struct direct_lane *lane = context;

    if (lane->sender)
        osd_recall(lane->sender, &lane->direct->layout.objects);
}

const struct rbd_engine DIRECT_ENGINE = {submit, recall};

/*
 * librbd removes an object only if the range covers all of it that the image has. Every write to such an object
 * overlaps the range, so none is under way, and none can prepare the object again until this request has ended.
 */
static void forget_removed_objects(struct direct_image *direct, struct write_grant *grant,
                                   const struct rbd_request *request)
{
    uint64_t object_bytes = UINT64_C(1) << direct->layout.order, end = request->offset + request->length;
    uint64_t first = spdk_divide_round_up(request->offset, object_bytes);
    uint64_t after = end >= direct->image->size_bytes ? last_object(direct, request) + 1 : end / object_bytes;

    if (first < after)
        object_bits_assign(&grant->prepared, first, after - 1, false);
}

uint64_t direct_before_change(struct direct_lane *lane, const struct rbd_request *request)
{
    struct write_grant *grant = valid_grant(lane->direct);

    if (grant && request->operation == RBD_ZERO)
        forget_removed_objects(lane->direct, grant, request);
    return grant ? grant->stamp : 0;
}

void direct_after_change(struct direct_lane *lane, const struct rbd_request *request, uint64_t stamp)
{
    struct direct_image *direct = lane->direct;
    uint64_t first = first_object(direct, request), last = last_object(direct, request);
    const struct direct_view *view = direct->published.view;
    struct write_grant *grant = valid_grant(direct);

    if (request->operation == RBD_ZERO)
        return;
    object_bits_assign(&direct->published.absent, first, last, false);
    if (request->operation != RBD_WRITE || request->result < 0 || view->obstacle || view->write_obstacle)
        return;
    if (!grant && ++direct->signals.writes_without_grant % WRITES_BEFORE_GRANT == 0)
        direct_signal(direct, GATE_GRANT_WANTED);
    else if (grant && grant->stamp == stamp)
        object_bits_assign(&grant->prepared, first, last, true);
}

bool direct_await_barrier(struct direct_lane *lane, struct rbd_request *request)
{
    return barrier_hold_request(lane->direct, request);
}
