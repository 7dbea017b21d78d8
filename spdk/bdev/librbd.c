/* Carries a request out through librbd, in one step or several. */
#include "bdev/io.h"

#include "spdk/likely.h"
#include "spdk/log.h"
#include "spdk/string.h"

#include "bdev/lease.h"

/* librbd starts a request for every object of a range at once, so a long range goes in pieces. */
#define ZEROING_STRIPES 32

static void start_step(struct rbd_io *io);

static uint64_t next_zeroing_length(const struct rbd_io *io)
{
    uint64_t piece = io->lane->image->stripe_unit * ZEROING_STRIPES;

    return spdk_min(io->length - io->zeroed, piece - (io->offset + io->zeroed) % piece);
}

static bool matches(const uint8_t *data, size_t length, const struct iovec *iov)
{
    for (size_t part; length > 0; data += part, length -= part, iov++) {
        part = spdk_min(length, iov->iov_len);
        if (memcmp(data, iov->iov_base, part) != 0)
            return false;
    }
    return true;
}

static void conclude(struct rbd_io *io, int result)
{
    struct spdk_bdev_io *bdev_io = spdk_bdev_io_from_ctx(io);

    free(io->scratch);
    direct_after_librbd(io, result);
    if (spdk_unlikely(result < 0 && result != -EILSEQ))
        SPDK_ERRLOG_RATELIMIT("I/O to %s failed: %s\n", bdev_io->bdev->name, spdk_strerror(-result));
    /* Only a plain write is sure to have been through an OSD. */
    if (bdev_io->type == SPDK_BDEV_IO_TYPE_WRITE && result == 0)
        rbd_io_finish(io, 0);
    else
        rbd_io_finish_under_lease(io, result);
}

/* A read comes back short only from beyond the end of an image that has shrunk. */
static int read_result(const struct rbd_io *io)
{
    return (uint64_t)io->result == io->length ? 0 : -ERANGE;
}

static void step_succeeded(struct rbd_io *io)
{
    struct spdk_bdev_io *bdev_io = spdk_bdev_io_from_ctx(io);

    switch (io->step == RBD_STEP_MAIN ? bdev_io->type : SPDK_BDEV_IO_TYPE_WRITE) {
    case SPDK_BDEV_IO_TYPE_READ:
        return conclude(io, read_result(io));
    case SPDK_BDEV_IO_TYPE_COMPARE:
        return conclude(io, read_result(io) ?: matches(io->scratch, io->length, bdev_io->u.bdev.iovs) ? 0 : -EILSEQ);
    case SPDK_BDEV_IO_TYPE_COPY:
        if (read_result(io) < 0)
            return conclude(io, -ERANGE);
        io->step = RBD_STEP_WRITE_COPY;
        return start_step(io);
    case SPDK_BDEV_IO_TYPE_UNMAP:
    case SPDK_BDEV_IO_TYPE_WRITE_ZEROES:
        io->zeroed += next_zeroing_length(io);
        if (io->zeroed < io->length)
            return start_step(io);
        break;
    default:
        break;
    }
    if (spdk_likely(!io->lane->image->cache_forced) || io->step == RBD_STEP_FLUSH)
        return conclude(io, 0);
    io->step = RBD_STEP_FLUSH;
    start_step(io);
}

static void resume(struct rbd_io *io, int result)
{
    if (result < 0)
        conclude(io, result);
    else
        start_step(io);
}

static void step_done(struct letter *letter)
{
    struct rbd_io *io = SPDK_CONTAINEROF(letter, struct rbd_io, completion);

    if (spdk_unlikely(io->result == -EROFS) && direct_retry_with_lock(io, resume))
        return;
    if (spdk_unlikely(io->result < 0))
        conclude(io, io->result);
    else
        step_succeeded(io);
}

/* On a thread of librbd's, which calls only once the messenger has let go of a write's buffers. */
static void on_completion(rbd_completion_t completion, void *arg)
{
    struct rbd_io *io = arg;

    io->result = exit_if_fenced(rbd_aio_get_return_value(completion));
    rbd_aio_release(completion);
    direct_post_completion(io);
}

static int call_librbd(struct rbd_io *io, rbd_completion_t completion)
{
    struct spdk_bdev_io *bdev_io = spdk_bdev_io_from_ctx(io);
    rbd_image_t image = io->lane->image->handle;
    const struct iovec *iov = bdev_io->u.bdev.iovs;
    int count = bdev_io->u.bdev.iovcnt;

    if (io->step == RBD_STEP_FLUSH)
        return rbd_aio_flush(image, completion);
    if (io->step == RBD_STEP_WRITE_COPY)
        return rbd_aio_write(image, io->offset, io->length, io->scratch, completion);
    switch (bdev_io->type) {
    case SPDK_BDEV_IO_TYPE_READ:
        return rbd_aio_readv(image, iov, count, io->offset, completion);
    case SPDK_BDEV_IO_TYPE_WRITE:
        return rbd_aio_writev(image, iov, count, io->offset, completion);
    case SPDK_BDEV_IO_TYPE_UNMAP: /* not rbd_aio_discard(), which skips small pieces: we promise zeros */
    case SPDK_BDEV_IO_TYPE_WRITE_ZEROES:
        return rbd_aio_write_zeroes(image, io->offset + io->zeroed, next_zeroing_length(io), completion, 0, 0);
    case SPDK_BDEV_IO_TYPE_COMPARE_AND_WRITE:
        return rbd_aio_compare_and_writev(image, io->offset, iov, count, bdev_io->u.bdev.fused_iovs,
                                          bdev_io->u.bdev.fused_iovcnt, completion, NULL, 0);
    case SPDK_BDEV_IO_TYPE_COMPARE:
    case SPDK_BDEV_IO_TYPE_COPY: {
        bool copy = bdev_io->type == SPDK_BDEV_IO_TYPE_COPY;
        uint64_t source = copy ? bdev_io->u.bdev.copy.src_offset_blocks * bdev_io->bdev->blocklen : io->offset;

        io->scratch = io->scratch ?: malloc(io->length);
        return io->scratch ? rbd_aio_read(image, source, io->length, io->scratch, completion) : -ENOMEM;
    }
    default:
        return -ENOTSUP;
    }
}

static void start_step(struct rbd_io *io)
{
    rbd_completion_t completion;

    io->completion.deliver = step_done;
    rbd_aio_create_completion(io, on_completion, &completion);
    int rc = call_librbd(io, completion);
    if (spdk_unlikely(rc < 0)) {
        rbd_aio_release(completion);
        conclude(io, rc);
    }
}

void rbd_io_send_to_librbd(struct rbd_io *io)
{
    io->lane->counters.librbd_ios++;
    io->step = RBD_STEP_MAIN;
    io->zeroed = 0;
    io->scratch = NULL;
    direct_before_librbd(io, resume);
}
