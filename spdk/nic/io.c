/*
 * A disk's I/O: passed to the base, and kept for another try when the fault is the path's. With a remote base, the
 * steps from send_to_base() to end_try() run on the link's thread. All else runs on the front end's.
 */
#include "nic/disk.h"

#include "spdk/env.h"
#include "spdk/nvme_spec.h"
#include "spdk/thread.h"

#include "bdev/command.h"
#include "nic/idle.h"

#define RETRY_PERIOD_US 20000
#define LATENCY_SAMPLES 32
/* Of a gateway's queue of 128, so that a stuck or throttled disk leaves room for the others of its link. */
#define QUEUE_SHARE 96

static struct disk_io *state_of(struct spdk_bdev_io *io)
{
    return (struct disk_io *)io->driver_ctx;
}

static struct disk_channel *channel_of(struct spdk_bdev_io *io)
{
    return spdk_io_channel_get_ctx(spdk_bdev_io_get_io_channel(io));
}

static struct spdk_bdev_io *io_of(struct letter *letter)
{
    return spdk_bdev_io_from_ctx(SPDK_CONTAINEROF(letter, struct disk_io, letter));
}

static bool splits_a_block(const struct spdk_bdev_io *io)
{
    for (int i = 0; i < io->u.bdev.iovcnt; i++) {
        if (io->u.bdev.iovs[i].iov_len % io->bdev->blocklen)
            return true;
    }
    return false;
}

/* Makes a private buffer if the base cannot work on the host's. */
static int prepare_copy(struct disk *disk, struct spdk_bdev_io *io)
{
    struct iovec *copy = &state_of(io)->copy;
    bool write = io->type == SPDK_BDEV_IO_TYPE_WRITE;

    if (!write && io->type != SPDK_BDEV_IO_TYPE_READ)
        return 0;
    if (!disk->base_uses_rdma && !(write && disk->needs_stable_writes) &&
        !(disk->needs_whole_blocks && splits_a_block(io)))
        return 0;
    copy->iov_len = io->u.bdev.num_blocks * io->bdev->blocklen;
    copy->iov_base = disk->base_uses_rdma ? spdk_dma_malloc(copy->iov_len, 0, NULL) : malloc(copy->iov_len);
    if (!copy->iov_base)
        return -ENOMEM;
    if (write)
        spdk_copy_iovs_to_buf(copy->iov_base, copy->iov_len, io->u.bdev.iovs, io->u.bdev.iovcnt);
    return 0;
}

static void finish_copy(struct spdk_bdev_io *io, bool success)
{
    struct iovec *copy = &state_of(io)->copy;

    if (!copy->iov_base)
        return;
    if (success && io->type == SPDK_BDEV_IO_TYPE_READ)
        spdk_copy_buf_to_iovs(io->u.bdev.iovs, io->u.bdev.iovcnt, copy->iov_base, copy->iov_len);
    (channel_of(io)->disk->base_uses_rdma ? spdk_dma_free : free)(copy->iov_base);
    copy->iov_base = NULL;
}

static bool is_path_fault(const struct disk *disk, const struct spdk_bdev_io *failed)
{
    uint32_t result;
    int type, code;

    /* The initiator's own failure, where no controller has answered: it found no path. */
    if (disk->link && failed->internal.status != SPDK_BDEV_IO_STATUS_NVME_ERROR)
        return true;
    spdk_bdev_io_get_nvme_status(failed, &result, &type, &code);
    return type == SPDK_NVME_SCT_PATH ||
           (type == SPDK_NVME_SCT_GENERIC &&
            (code == SPDK_NVME_SC_ABORTED_SQ_DELETION || code == SPDK_NVME_SC_ABORTED_BY_REQUEST ||
             code == SPDK_NVME_SC_COMMAND_INTERRUPTED || code == SPDK_NVME_SC_NAMESPACE_NOT_READY ||
             code == SPDK_NVME_SC_INVALID_NAMESPACE_OR_FORMAT));
}

static void release_if_unused(struct disk_channel *channel)
{
    struct spdk_io_channel_iter *iteration = channel->release;

    if (!iteration || channel->in_flight)
        return;
    if (channel->base)
        spdk_put_io_channel(channel->base);
    channel->base = NULL;
    channel->release = NULL;
    spdk_for_each_channel_continue(iteration, 0);
}

void disk_release_base(struct spdk_io_channel_iter *iteration)
{
    struct disk_channel *channel = spdk_io_channel_get_ctx(spdk_io_channel_iter_get_channel(iteration));

    channel->release = iteration;
    release_if_unused(channel);
}

static void dispatch(struct disk_channel *channel, struct spdk_bdev_io *io);

static int retry(void *arg)
{
    struct disk_channel *channel = arg;
    STAILQ_HEAD(, disk_io) due = STAILQ_HEAD_INITIALIZER(due);
    struct disk_io *state;

    spdk_poller_unregister(&channel->retry);
    STAILQ_CONCAT(&due, &channel->waiting);
    while ((state = STAILQ_FIRST(&due))) {
        STAILQ_REMOVE_HEAD(&due, link);
        channel->disk->waiting_ios--;
        dispatch(channel, spdk_bdev_io_from_ctx(state));
    }
    return SPDK_POLLER_BUSY;
}

static void hold(struct disk_channel *channel, struct spdk_bdev_io *io)
{
    STAILQ_INSERT_TAIL(&channel->waiting, state_of(io), link);
    channel->disk->waiting_ios++;
    if (!channel->retry)
        channel->retry = SPDK_POLLER_REGISTER(retry, channel, RETRY_PERIOD_US);
}

static void complete_or_hold(struct spdk_bdev_io *io)
{
    struct disk_channel *channel = channel_of(io);
    struct disk_io *state = state_of(io);

    if (--channel->in_flight == 0)
        channel->disk->busy_channels--;
    for (struct disk_io *next; channel->in_flight < QUEUE_SHARE && (next = STAILQ_FIRST(&channel->over_share));) {
        STAILQ_REMOVE_HEAD(&channel->over_share, link);
        dispatch(channel, spdk_bdev_io_from_ctx(next));
    }
    finish_copy(io, state->status == SPDK_BDEV_IO_STATUS_SUCCESS);
    if (state->try_again)
        hold(channel, io);
    else
        spdk_bdev_io_complete(io, state->status);
    release_if_unused(channel);
}

static void receive_from_link(struct letter *letter)
{
    t_load.saw_io = true;
    complete_or_hold(io_of(letter));
}

static void end_try(struct spdk_bdev_io *io, enum spdk_bdev_io_status status, bool try_again)
{
    struct disk_channel *channel = channel_of(io);

    t_load.in_flight--;
    state_of(io)->status = status;
    state_of(io)->try_again = try_again;
    if (!channel->disk->link)
        return complete_or_hold(io);
    state_of(io)->letter.deliver = receive_from_link;
    mailbox_post(channel->answers, &state_of(io)->letter);
}

static void completed(struct spdk_bdev_io *base_io, bool success, void *arg)
{
    struct spdk_bdev_io *io = arg;

    if (!success && is_path_fault(channel_of(io)->disk, base_io)) {
        end_try(io, SPDK_BDEV_IO_STATUS_FAILED, true);
    } else {
        int64_t latency_ticks = spdk_thread_get_last_tsc(NULL) - spdk_bdev_io_get_submit_tsc(base_io);

        t_load.saw_io = true;
        t_load.latency_ticks += spdk_max(latency_ticks, 0) / LATENCY_SAMPLES - t_load.latency_ticks / LATENCY_SAMPLES;
        end_try(io, spdk_bdev_io_set_base_io_status(io, base_io), false);
    }
    spdk_bdev_free_io(base_io);
}

static int submit_to_base(struct disk *disk, struct spdk_io_channel *channel, struct spdk_bdev_io *io)
{
    uint64_t first = io->u.bdev.offset_blocks + disk->offset_blocks, count = io->u.bdev.num_blocks;
    struct spdk_bdev_desc *base = state_of(io)->base;
    struct iovec *copy = &state_of(io)->copy;

    switch (io->type) {
    case SPDK_BDEV_IO_TYPE_FLUSH:
        return spdk_bdev_flush_blocks(base, channel, first, count, completed, io);
    case SPDK_BDEV_IO_TYPE_UNMAP:
        return spdk_bdev_unmap_blocks(base, channel, first, count, completed, io);
    case SPDK_BDEV_IO_TYPE_WRITE_ZEROES:
        return spdk_bdev_write_zeroes_blocks(base, channel, first, count, completed, io);
    case SPDK_BDEV_IO_TYPE_READ:
    case SPDK_BDEV_IO_TYPE_WRITE:
        return (io->type == SPDK_BDEV_IO_TYPE_READ ? spdk_bdev_readv_blocks : spdk_bdev_writev_blocks)(
            base, channel, copy->iov_base ? copy : io->u.bdev.iovs, copy->iov_base ? 1 : io->u.bdev.iovcnt, first,
            count, completed, io);
    default:
        return -ENOTSUP;
    }
}

static void send_to_base(struct spdk_bdev_io *io)
{
    struct disk *disk = channel_of(io)->disk;
    struct spdk_io_channel **channel = disk->link ? &disk->link_channel : &channel_of(io)->base;

    if (!*channel)
        *channel = spdk_bdev_get_io_channel(state_of(io)->base);
    t_load.in_flight++;
    int rc = *channel ? submit_to_base(disk, *channel, io) : -ENOMEM;
    if (rc < 0)
        end_try(io, SPDK_BDEV_IO_STATUS_FAILED, rc == -ENOMEM);
}

static void receive_on_link(struct letter *letter)
{
    t_load.saw_io = true;
    send_to_base(io_of(letter));
}

static void dispatch(struct disk_channel *channel, struct spdk_bdev_io *io)
{
    struct disk *disk = channel->disk;

    if (disk->closing)
        return spdk_bdev_io_complete(io, SPDK_BDEV_IO_STATUS_FAILED);
    if (channel->in_flight >= QUEUE_SHARE && disk->link && link_is_shared(disk->link)) {
        STAILQ_INSERT_TAIL(&channel->over_share, state_of(io), link);
        return;
    }
    if (!(state_of(io)->base = disk->base) || prepare_copy(disk, io) < 0)
        return hold(channel, io);
    if (channel->in_flight++ == 0)
        disk->busy_channels++;
    if (!disk->link)
        return send_to_base(io);
    state_of(io)->letter.deliver = receive_on_link;
    link_post(disk->link, &state_of(io)->letter);
}

void disk_submit(struct spdk_io_channel *channel, struct spdk_bdev_io *io)
{
    t_load.saw_io = true;
    /* SPDK's read-only virtio disk stops plain writes alone, and its NVMe controller stops nothing. */
    if (channel_of(io)->disk->read_only && io->type != SPDK_BDEV_IO_TYPE_READ && io->type != SPDK_BDEV_IO_TYPE_FLUSH)
        return spdk_bdev_io_complete_nvme_status(io, 0, SPDK_NVME_SCT_GENERIC, NVME_SC_WRITE_PROTECTED);
    state_of(io)->copy.iov_base = NULL;
    dispatch(spdk_io_channel_get_ctx(channel), io);
}
