/* A reactor's part: sends what may go direct, and declines the rest. */
#include "spdk/likely.h"
#include "spdk/util.h"

#include "direct/inherit.h"
#include "direct/lock.h"
#include "direct/map_loader.h"
#include "rbd/lease.h"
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
    uint64_t header_changes, stamp; /* of the view, and of the grant or 0, when it was sent */
    unsigned pending;
    uint8_t missing; /* a bit for each of its objects that a read has found to be so */
    union {
        struct piece pieces[MAX_PIECES];
        struct inherited_read inherited; /* once those are answered */
    };
};

_Static_assert(sizeof(struct progress) <= ENGINE_STATE_BYTES, "it is kept in the request");

static struct progress *progress_of(struct rbd_request *request)
{
    return (struct progress *)request->engine_state;
}

static bool is_current(const struct direct_image *direct, const struct direct_view *view)
{
    return view->header_changes == direct->signals.header_changes;
}

static void note_missing(struct rbd_request *request, uint64_t object)
{
    struct progress *progress = progress_of(request);

    progress->missing |= 1 << (object - first_object(progress->lane->direct, request));
    request->needs_presence = true;
}

static void learn_missing(struct rbd_request *request, uint64_t object)
{
    struct direct_image *direct = progress_of(request)->lane->direct;
    struct write_grant *grant = valid_grant(direct);

    note_missing(request, object);
    if (grant && grant->stamp == progress_of(request)->stamp)
        object_table_learn(grant->objects, object, OBJECT_ABSENT);
    else if (!grant && lock_may_be_taken_unasked(direct))
        direct_miss_grant(direct);
}

static bool may_read_parent(const struct direct_image *direct, const struct direct_view *view, uint64_t offset)
{
    const struct object_bits *trimmed = &direct->published.trimmed;
    uint64_t object = offset >> direct->layout.order;

    return object << direct->layout.order >= view->inheritance.overlap ||
           (view->inheritance.parent && object < trimmed->count && !object_bits_test(trimmed, object));
}

/* Like inherit(), for the parts of the request whose objects are missing. */
static bool read_missing_objects(struct rbd_request *request)
{
    struct progress *progress = progress_of(request);
    struct direct_image *direct = progress->lane->direct;
    const struct direct_view *view = direct->published.view;
    uint64_t at = request->offset, end = at + request->length;
    uint64_t boundary = spdk_min((first_object(direct, request) + 1) << direct->layout.order, end);

    at = progress->missing & 1 ? at : boundary;
    end = progress->missing & 2 ? end : boundary;
    /* A flatten or a resize may have ended since the OSD looked. */
    if (direct->signals.header_changes != progress->header_changes)
        request->declined = REASON_HEADER_CHANGED;
    else if (!may_read_parent(direct, view, at) || !may_read_parent(direct, view, end - 1))
        request->declined = REASON_ABSENT_OBJECT;
    if (request->declined)
        return true;
    progress->inherited.request = request;
    progress->inherited.lane = progress->lane;
    progress->inherited.inheritance = view->inheritance;
    progress->inherited.at = at;
    progress->inherited.end = end;
    return inherit(&progress->inherited);
}

static enum reason judge_answer(struct rbd_request *request, const struct osd_request *osd)
{
    switch (-osd->result) {
    case 0:
        return osd->unanswered;
    case ENOENT:
        if (request->operation == RBD_WRITE)
            return REASON_ABSENT_OBJECT;
        learn_missing(request, osd->call.object);
        return REASON_NONE;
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
    if (osd->has_read_crc && osd->call.data.length == request->length)
        request->data_crc = &osd->read_crc;
    if (--progress->pending > 0)
        return;
    if (request->operation == RBD_WRITE)
        lane_end_write(progress->lane);
    if (spdk_likely(!progress->missing) || request->declined || read_missing_objects(request))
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
        sent += call->data.length;
        /* The lease lapses while the roster's OSD is stalled, which need not hold this image up. */
        if (grant && request->operation == RBD_READ && object_state(grant->objects, call->object) == OBJECT_ABSENT &&
            lease_is_valid()) {
            note_missing(request, call->object);
            request->needs_lease = true;
            continue;
        }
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
    }
    return progress->pending > 0 ? REASON_NONE : request->declined;
}

static bool is_librbds_turn(struct direct_lane *lane, enum rbd_operation operation)
{
    uint64_t *next_ms = operation == RBD_WRITE ? &lane->next_librbd_write_ms : &lane->next_librbd_read_ms;
    uint64_t now = coarse_now_ms();

    if (spdk_likely(now < *next_ms) || !lease_is_valid()) /* librbd's answer would wait for the lease */
        return false;
    bool first = *next_ms == 0;
    *next_ms = now + LIBRBD_VISIT_MS;
    return !first;
}

static enum reason objection(const struct direct_image *direct, const struct direct_view *view,
                             const struct write_grant *grant, const struct rbd_request *request)
{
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
        return REASON_NONE;
    if (!grant)
        return direct->published.grant_failed ? REASON_GRANT_FAILED : REASON_NO_GRANT;
    bool dirty =
        object_state(grant->objects, first) == OBJECT_DIRTY && object_state(grant->objects, last) == OBJECT_DIRTY;
    return dirty ? REASON_NONE : REASON_FIRST_WRITE;
}

static enum reason submit(void *context, struct rbd_request *request)
{
    struct direct_lane *lane = context;
    struct direct_image *direct = lane->direct;
    const struct direct_view *view = direct->published.view;
    const struct write_grant *grant = valid_grant(direct);
    struct progress *progress = progress_of(request);
    enum reason declined = objection(direct, view, grant, request);

    assert(lane->owner == spdk_get_thread() && !request->declined);
    if (grant && spdk_unlikely(object_table_lacks_page(grant->objects, first_object(direct, request))))
        map_loader_want(direct, grant->objects, first_object(direct, request));
    if (declined)
        return declined;
    if (is_librbds_turn(lane, request->operation))
        return REASON_TIMESTAMPS;
    if (spdk_unlikely(!lane->sender) && !lane_sender(lane, view->session))
        return REASON_NO_RESOURCES;
    progress->lane = lane;
    progress->pending = 0;
    progress->missing = 0;
    progress->header_changes = view->header_changes;
    progress->stamp = grant ? grant->stamp : 0;
    request->result = 0;
    if ((declined = send_pieces(lane, request, grant)))
        return declined;
    if (request->operation == RBD_WRITE)
        lane->writes++;
    else if (progress->pending == 0 && read_missing_objects(request))
        rbd_request_send_home(request);
    return REASON_NONE;
}

static void recall(void *context)
{
    struct direct_lane *lane = context;

    if (lane->sender)
        osd_recall(lane->sender, &lane->direct->layout.objects);
}

const struct rbd_engine DIRECT_ENGINE = {submit, recall};
