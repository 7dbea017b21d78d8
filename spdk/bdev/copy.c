#include "bdev/copy.h"

#include "rbd/presence.h"
#include "rbd/request_job.h"

#define PIECE_BYTES (4 << 20)
#define PIECE_STRIPES 64

static void submission_done(struct spdk_bdev_io *bdev_io, bool success, void *arg)
{
    struct copy *copy = arg;

    copy->done(copy, bdev_io);
}

int copy_submit(struct spdk_bdev_desc *desc, struct spdk_io_channel *channel, struct copy *copy)
{
    copy->index = 0;
    copy->start = copy->at = copy->plan.written.start;
    copy->surveyed = false;
    /* SPDK has no request for this, so a copy of one block carries it. It must not be onto itself. */
    return spdk_bdev_copy_blocks(desc, channel, 0, 1, 1, submission_done, copy);
}

struct copy *copy_of(struct spdk_bdev_io *bdev_io)
{
    return bdev_io->internal.cb == submission_done ? bdev_io->internal.caller_ctx : NULL;
}

static const struct copy_range *range_of(const struct copy *copy)
{
    return &copy->plan.ranges[copy->index];
}

static uint64_t end_of_range(const struct copy *copy)
{
    return copy->start + range_of(copy)->length;
}

static size_t cell_at(const struct copy *copy, uint64_t offset)
{
    return offset / COPY_CELL_BYTES - copy->start / COPY_CELL_BYTES;
}

/* Where the data or the hole that comes next ends. */
static uint64_t end_of_run(const struct copy *copy)
{
    bool has_data = copy->has_data[cell_at(copy, copy->at)];
    uint64_t end = copy->at;

    while (end < end_of_range(copy) && copy->has_data[cell_at(copy, end)] == has_data)
        end += COPY_CELL_BYTES - end % COPY_CELL_BYTES;
    return spdk_min(end, end_of_range(copy));
}

void copy_choose_step(struct rbd_io *io)
{
    struct rbd_request *request = &io->request;
    const struct copy *copy = io->copy;
    uint64_t at = copy->at;

    request->offset = at;
    request->source_offset = range_of(copy)->offset + (at - copy->start);
    request->needs_lease = request->needs_presence = false;
    if (!copy->surveyed) {
        request->operation = RBD_SURVEY;
        request->length = range_of(copy)->length;
    } else if (copy->has_data[cell_at(copy, at)]) {
        request->operation = RBD_COPY;
        request->length = spdk_min(end_of_run(copy) - at, copy->piece_bytes - at % copy->piece_bytes);
    } else {
        request->operation = RBD_ZERO;
        request->length = end_of_run(copy) - at;
    }
}

/* A read of such an image is right only after steps that its owner's admission takes. */
static bool may_read_stale_data(const struct rbd_bdev *source)
{
    return source->image.migrates_snapshots || (source->image.cache_forced && !source->admission.serving);
}

static int check_reader(struct rbd_image *source, struct rbd_request *request)
{
    struct copy *copy = SPDK_CONTAINEROF(request, struct rbd_io, request)->copy;

    return copy->check_reader(copy, SPDK_CONTAINEROF(source, struct rbd_bdev, image));
}

struct rbd_bdev *copy_find_source(struct rbd_io *io)
{
    return io->copy->find_source(io->copy, range_of(io->copy)->source);
}

int copy_take_source(struct rbd_io *io)
{
    struct copy *copy = io->copy;
    struct rbd_bdev *source = copy_find_source(io);

    if (!source)
        return -ESOURCE;
    if (!copy->surveyed) {
        uint64_t stripe_unit = spdk_min(source->image.stripe_unit, io->lane->rbd->image.stripe_unit);

        copy->surveyed_uuid = source->spec.uuid;
        copy->piece_bytes = spdk_min(PIECE_BYTES, PIECE_STRIPES * stripe_unit);
    }
    if (source->image.gone || may_read_stale_data(source) ||
        spdk_uuid_compare(&source->spec.uuid, &copy->surveyed_uuid) != 0)
        return -ESOURCE;
    if (range_of(copy)->offset + range_of(copy)->length > source->image.size_bytes)
        return -ERANGE;
    if (io->request.operation != RBD_ZERO) {
        rbd_image_get(&source->image);
        io->request.source = &source->image;
        io->request.check_source = check_reader;
    }
    return 0;
}

void copy_drop_source(struct rbd_io *io)
{
    if (io->request.source)
        rbd_image_put_from_reactor(io->request.source);
    io->request.source = NULL;
}

static int note_extent(uint64_t offset, size_t length, int exists, void *arg)
{
    struct copy *copy = arg;
    const struct copy_range *range = range_of(copy);
    uint64_t start = spdk_max(offset, range->offset), end = spdk_min(offset + length, range->offset + range->length);

    if (exists && start < end) {
        size_t first = cell_at(copy, copy->start + (start - range->offset));
        size_t last = cell_at(copy, copy->start + (end - range->offset) - 1);

        memset(&copy->has_data[first], true, last - first + 1);
    }
    return 0;
}

static int survey(struct rbd_image *image, struct rbd_request *request)
{
    struct copy *copy = SPDK_CONTAINEROF(request, struct rbd_io, request)->copy;
    struct rbd_bdev *source = SPDK_CONTAINEROF(image, struct rbd_bdev, image);
    /* To use the object map, librbd tries to take the image's lock, which is for its owner. */
    bool by_object_map = source->admission.serving;
    int rc = rbd_diff_iterate2(image->io_handle, NULL, request->source_offset, request->length, true, by_object_map,
                               note_extent, copy);

    presence_check_pools(image);
    request->needs_lease = request->needs_presence = true;
    return rc < 0 ? rc : check_reader(image, request);
}

void copy_survey(struct rbd_io *io)
{
    struct rbd_request *request = &io->request;
    struct rbd_image *source = request->source;
    /* These are read whole, and the engine finds their zeros. See find_data() in rbd/sparing.c for clones. */
    bool is_unknown = source->is_clone || source->spec.encryption.count || request->length <= COPY_CELL_BYTES;

    memset(io->copy->has_data, is_unknown, sizeof(io->copy->has_data));
    request->result = 0;
    if (is_unknown)
        rbd_request_send_home(request);
    else
        rbd_request_run_job(source, request, survey);
}

bool copy_advance(struct rbd_io *io)
{
    struct copy *copy = io->copy;

    if (io->request.operation == RBD_SURVEY) {
        copy->surveyed = true;
        return true;
    }
    copy->at = io->dispatched_end;
    if (copy->at < end_of_range(copy))
        return true;
    copy->start = copy->at;
    copy->surveyed = false;
    return ++copy->index < copy->plan.count;
}
