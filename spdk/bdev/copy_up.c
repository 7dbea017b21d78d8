#include "bdev/copy_up.h"

#include "spdk/likely.h"

void copy_ups_open(struct rbd_bdev *rbd)
{
    struct copy_ups *copy_ups = &rbd->copy_ups;
    rbd_image_info_t info = {.order = 22};

    rbd_stat(rbd->image.handle, &info, sizeof(info));
    rbd_get_stripe_count(rbd->image.handle, &copy_ups->stripe_count);
    copy_ups->stripe_count = spdk_max(copy_ups->stripe_count, 1);
    copy_ups->object_bytes = UINT64_C(1) << info.order;
    /* What the image grows by later has no parent. */
    if (rbd->image.is_clone)
        copy_ups->done =
            object_bits_create(rbd->image.size_bytes + copy_ups->object_bytes * copy_ups->stripe_count, info.order);
}

void copy_ups_free(struct rbd_bdev *rbd)
{
    free(rbd->copy_ups.done.words);
}

static uint64_t object_of_stripe(const struct rbd_bdev *rbd, uint64_t stripe)
{
    uint64_t count = rbd->copy_ups.stripe_count;
    uint64_t stripes_per_set = rbd->copy_ups.object_bytes / rbd->image.stripe_unit * count;

    return stripe / stripes_per_set * count + stripe % count;
}

static bool may_need_copy_up(const struct rbd_bdev *rbd, uint64_t stripe)
{
    const struct object_bits *done = &rbd->copy_ups.done;
    uint64_t object = object_of_stripe(rbd, stripe);

    return object < done->count && !object_bits_test(done, object);
}

uint64_t copy_up_bytes(const struct rbd_bdev *rbd, const struct rbd_request *request)
{
    uint64_t unit = rbd->image.stripe_unit, objects = 0;

    for (uint64_t stripe = request->offset / unit; stripe * unit < request->offset + request->length; stripe++)
        objects += may_need_copy_up(rbd, stripe);
    return objects * rbd->copy_ups.object_bytes;
}

static uint64_t first_to_copy_up(const struct rbd_bdev *rbd, uint64_t offset, uint64_t length)
{
    uint64_t unit = rbd->image.stripe_unit;

    for (uint64_t stripe = offset / unit; stripe * unit < offset + length; stripe++) {
        if (may_need_copy_up(rbd, stripe))
            return spdk_max(stripe * unit, offset);
    }
    return NO_COPY_UP;
}

uint64_t copy_up_next(const struct rbd_bdev *rbd, const struct rbd_request *request)
{
    if (spdk_likely(!rbd->image.is_clone) || request->operation == RBD_SURVEY)
        return NO_COPY_UP;
    if (rbd->image.migrates_snapshots && request->operation == RBD_COPY && !request->source)
        return first_to_copy_up(rbd, request->source_offset, request->length);
    if (rbd->image.migrates_snapshots && !rbd_changes_data(request->operation))
        return first_to_copy_up(rbd, request->offset, request->length);
    /* Any clone may have a snapshot by then. A zeroing creates no object, and a compare-and-write waits anyway. */
    if (rbd->image.full_try && (request->operation == RBD_WRITE || request->operation == RBD_COPY))
        return first_to_copy_up(rbd, request->offset, request->length);
    return NO_COPY_UP;
}

static void note_done(struct rbd_bdev *rbd, uint64_t offset, uint64_t length)
{
    uint64_t unit = rbd->image.stripe_unit;

    for (uint64_t stripe = offset / unit; stripe * unit < offset + length; stripe++) {
        uint64_t object = object_of_stripe(rbd, stripe);

        object_bits_assign(&rbd->copy_ups.done, object, object, true);
    }
}

void copy_up_note_answer(struct rbd_bdev *rbd, const struct rbd_request *request)
{
    if (!rbd->copy_ups.done.count || request->result < 0)
        return;
    if (request->copy_up_at != NO_COPY_UP)
        note_done(rbd, request->copy_up_at, 1);
    else if (request->operation == RBD_WRITE)
        note_done(rbd, request->offset, request->length);
}
