#include "bdev/command.h"

#include "spdk/env.h"
#include "spdk/likely.h"
#include "spdk/log.h"
#include "spdk/nvme_spec.h"
#include "spdk/string.h"

#include "bdev/copy.h"
#include "bdev/room.h"
#include "util/clock.h"

struct failure {
    int error, status_type, status_code;
    enum reason reason;
};

/* The last is for any other error. */
static const struct failure FAILURES[] = {
    {EWITHDRAWN, SPDK_NVME_SCT_PATH, SPDK_NVME_SC_ASYMMETRIC_ACCESS_TRANSITION, REASON_WITHDRAWN},
    {EGAVEWAY, SPDK_NVME_SCT_PATH, SPDK_NVME_SC_ASYMMETRIC_ACCESS_TRANSITION, REASON_GAVE_WAY},
    {EROFS, SPDK_NVME_SCT_GENERIC, NVME_SC_WRITE_PROTECTED, REASON_WRITE_PROTECTED},
    {ERANGE, SPDK_NVME_SCT_GENERIC, SPDK_NVME_SC_LBA_OUT_OF_RANGE, REASON_OUT_OF_RANGE},
    {ENOENT, SPDK_NVME_SCT_GENERIC, SPDK_NVME_SC_NAMESPACE_NOT_READY, REASON_IMAGE_GONE},
    {ESOURCE, SPDK_NVME_SCT_GENERIC, SPDK_NVME_SC_NAMESPACE_NOT_READY, REASON_COPY_SOURCE},
    {ENOMEM, SPDK_NVME_SCT_GENERIC, SPDK_NVME_SC_INTERNAL_DEVICE_ERROR, REASON_NO_MEMORY},
    {0, SPDK_NVME_SCT_GENERIC, SPDK_NVME_SC_INTERNAL_DEVICE_ERROR, REASON_IO_ERROR},
};

bool command_is_supported(void *rbd, enum spdk_bdev_io_type type)
{
    switch (type) {
    case SPDK_BDEV_IO_TYPE_READ:
    case SPDK_BDEV_IO_TYPE_WRITE:
    case SPDK_BDEV_IO_TYPE_FLUSH:
    case SPDK_BDEV_IO_TYPE_RESET:
    case SPDK_BDEV_IO_TYPE_UNMAP:
    case SPDK_BDEV_IO_TYPE_WRITE_ZEROES:
    case SPDK_BDEV_IO_TYPE_COMPARE_AND_WRITE:
    /* SPDK's emulation of these two would turn a path status into a device error. */
    case SPDK_BDEV_IO_TYPE_COMPARE:
    case SPDK_BDEV_IO_TYPE_COPY:
        return true;
    default:
        return false;
    }
}

static void parse_operation(struct rbd_request *request, struct spdk_bdev_io *bdev_io)
{
    const struct spdk_bdev_io_block_params *params = &bdev_io->u.bdev;

    request->data = request->expected = (struct rbd_buffers){params->iovs, params->iovcnt};
    request->data_crc = NULL;
    request->deallocates = bdev_io->type == SPDK_BDEV_IO_TYPE_UNMAP;
    switch (bdev_io->type) {
    case SPDK_BDEV_IO_TYPE_READ:
        request->operation = RBD_READ;
        break;
    case SPDK_BDEV_IO_TYPE_WRITE:
        request->operation = RBD_WRITE;
        request->data_crc = params->has_crc32c ? &params->crc32c : NULL;
        break;
    case SPDK_BDEV_IO_TYPE_COMPARE:
        request->operation = RBD_COMPARE;
        break;
    case SPDK_BDEV_IO_TYPE_COMPARE_AND_WRITE:
        request->operation = RBD_COMPARE_AND_WRITE;
        request->data = (struct rbd_buffers){params->fused_iovs, params->fused_iovcnt};
        break;
    case SPDK_BDEV_IO_TYPE_COPY:
        request->operation = RBD_COPY;
        request->source_offset = params->copy.src_offset_blocks * bdev_io->bdev->blocklen;
        break;
    default:
        assert(bdev_io->type == SPDK_BDEV_IO_TYPE_UNMAP || bdev_io->type == SPDK_BDEV_IO_TYPE_WRITE_ZEROES);
        request->operation = RBD_ZERO;
    }
}

void command_parse(struct rbd_io *io)
{
    struct spdk_bdev_io *bdev_io = spdk_bdev_io_from_ctx(io);
    struct rbd_request *request = &io->request;

    parse_operation(request, bdev_io);
    request->offset = bdev_io->u.bdev.offset_blocks * bdev_io->bdev->blocklen;
    request->length = bdev_io->u.bdev.num_blocks * bdev_io->bdev->blocklen;
    request->home = io->lane->reactor->mailbox;
    request->declined = REASON_NONE;
    request->copied = NULL;
    request->source = NULL;
    io->copy = NULL;
    request->resent = request->voided_by_map = request->needs_lease = request->needs_presence = false;

    struct range whole = {request->offset, request->offset + request->length}, none = {0};
    io->claim.changed = rbd_changes_data(request->operation) ? whole : none;
    io->claim.read = rbd_changes_data(request->operation) ? none : whole;
    counter_add(&io->lane->counters.changes, rbd_changes_data(request->operation));
    if (spdk_likely(request->operation != RBD_COPY))
        return;
    if ((io->copy = copy_of(bdev_io))) {
        io->claim.changed = io->copy->plan.written;
        io->claim.read = io->copy->plan.read;
    } else {
        io->claim.read = (struct range){request->source_offset, request->source_offset + request->length};
    }
}

static void record_latency(struct rbd_io *io, struct spdk_bdev_io *bdev_io)
{
    if (bdev_io->type != SPDK_BDEV_IO_TYPE_READ && bdev_io->type != SPDK_BDEV_IO_TYPE_WRITE)
        return;
    enum direction direction = bdev_io->type == SPDK_BDEV_IO_TYPE_READ ? DIRECTION_READ : DIRECTION_WRITE;
    uint64_t first_bound_ticks = spdk_get_ticks_hz() * LATENCY_FIRST_BOUND_US / SPDK_SEC_TO_USEC;
    /* When this reactor woke for the answer, which is close enough and saves reading the clock. */
    int64_t ticks = spdk_thread_get_last_tsc(io->lane->owner) - spdk_bdev_io_get_submit_tsc(bdev_io);
    uint64_t units = spdk_max(ticks, 0) / spdk_max(first_bound_ticks, 1);
    unsigned bucket = units ? spdk_min(64 - __builtin_clzll(units), LATENCY_BUCKETS - 1) : 0;
    counter_add(&io->lane->counters.latency[direction][bucket], 1);
}

/* The OSD's CRC becomes the data digest that the host checks. */
static void pass_on_digest(const struct rbd_request *request, struct spdk_bdev_io *bdev_io)
{
    if (bdev_io->type == SPDK_BDEV_IO_TYPE_READ && request->data_crc) {
        bdev_io->u.bdev.crc32c = *request->data_crc;
        bdev_io->u.bdev.has_crc32c = true;
    }
}

/* An image that has gone is reported as such. */
static bool is_image_at_fault(const struct rbd_bdev *rbd, enum reason reason)
{
    return reason == REASON_IO_ERROR || reason == REASON_NO_MEMORY ||
           (reason == REASON_WRITE_PROTECTED && !rbd->spec.read_only);
}

static void fail(struct rbd_io *io, struct spdk_bdev_io *bdev_io, int error)
{
    const struct failure *failure = FAILURES;
    struct rbd_bdev *rbd = io->lane->rbd;

    while (failure->error && failure->error != error)
        failure++;
    if (failure->reason == REASON_IO_ERROR)
        SPDK_ERRLOG_RATELIMIT("I/O to %s failed: %s\n", bdev_io->bdev->name, spdk_strerror(error));
    if (is_image_at_fault(rbd, failure->reason)) {
        rbd->admission.last_error = error;
        rbd->admission.last_error_ms = coarse_now_ms();
    }
    rbd_bdev_count(rbd, failure->reason);
    spdk_bdev_io_complete_nvme_status(bdev_io, 0, failure->status_type, failure->status_code);
}

void command_answer(struct rbd_io *io, int result)
{
    struct spdk_bdev_io *bdev_io = spdk_bdev_io_from_ctx(io);

    if (spdk_likely(result == 0)) {
        record_latency(io, bdev_io);
        pass_on_digest(&io->request, bdev_io);
        spdk_bdev_io_complete(bdev_io, SPDK_BDEV_IO_STATUS_SUCCESS);
    } else if (result == -EILSEQ) {
        spdk_bdev_io_complete(bdev_io, SPDK_BDEV_IO_STATUS_MISCOMPARE);
    } else {
        fail(io, bdev_io, -result);
    }
}
