/* Keeps what the engine knows of an image's objects true, through the changes that librbd makes for hosts. */
#include "spdk/util.h"

#include "direct/barrier.h"
#include "direct/lane.h"

/*
 * librbd removes an object only if the range covers all of it that the image has. Every other change to such an object
 * overlaps the range, so none is under way.
 */
static bool may_remove(const struct direct_image *direct, const struct rbd_request *request, uint64_t object)
{
    uint64_t object_end = spdk_min((object + 1) << direct->layout.order, direct->image->size_bytes);
    bool may_zero = request->operation == RBD_ZERO || request->source;

    return may_zero && request->offset <= object << direct->layout.order &&
           request->offset + request->length >= object_end;
}

static bool is_inherited(const struct direct_image *direct, uint64_t object)
{
    return object << direct->layout.order < direct->published.view->inheritance.overlap;
}

static void forget(struct direct_image *direct, struct object_table *table, const struct rbd_request *request,
                   uint64_t object)
{
    /* With no parent, zeroing some of a missing object leaves it reading as one. */
    if (may_remove(direct, request, object))
        object_table_set(table, object, OBJECT_CHANGED);
    else if (request->operation != RBD_ZERO || is_inherited(direct, object))
        object_table_note_change(table, object);
}

/* From a change that has succeeded, and was made under one grant from beginning to end. */
static void learn(struct direct_image *direct, struct object_table *table, const struct rbd_request *request,
                  uint64_t object)
{
    bool covers_object = request->operation == RBD_ZERO && may_remove(direct, request, object) &&
                         request->offset + request->length >= (object + 1) << direct->layout.order;

    if (request->operation == RBD_WRITE)
        object_table_set(table, object, OBJECT_DIRTY);
    else if (covers_object && !is_inherited(direct, object))
        object_table_set(table, object, OBJECT_ABSENT);
}

uint64_t direct_before_change(struct direct_lane *lane, const struct rbd_request *request)
{
    struct direct_image *direct = lane->direct;
    struct write_grant *grant = valid_grant(direct);

    for (uint64_t object = first_object(direct, request); object <= last_object(direct, request); object++) {
        if (grant)
            forget(direct, grant->objects, request, object);
        if (may_remove(direct, request, object))
            object_bits_assign(&direct->published.trimmed, object, object, true);
    }
    return grant ? grant->stamp : 0;
}

void direct_after_change(struct direct_lane *lane, const struct rbd_request *request, uint64_t stamp)
{
    struct direct_image *direct = lane->direct;
    struct write_grant *grant = valid_grant(direct);

    if (!grant) {
        if (request->operation == RBD_WRITE && request->result == 0)
            direct_miss_grant(direct);
        return;
    }
    for (uint64_t object = first_object(direct, request); object <= last_object(direct, request); object++) {
        /* The grant may be newer than the request, and its table have been filled while that was under way. */
        forget(direct, grant->objects, request, object);
        if (grant->stamp == stamp && request->result == 0)
            learn(direct, grant->objects, request, object);
    }
}

bool direct_await_barrier(struct direct_lane *lane, struct rbd_request *request)
{
    return barrier_hold_request(lane->direct, request);
}
