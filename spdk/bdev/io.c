#include "bdev/io.h"

#include "spdk/env.h"
#include "spdk/likely.h"
#include "spdk/log.h"
#include "spdk/nvme_spec.h"
#include "spdk/string.h"

#include "bdev/lease.h"

#define LEASE_POLL_US 5000
#define EWITHDRAWN EREMCHG
#define NVME_SC_WRITE_PROTECTED 0x20 /* missing from SPDK's list */

static int g_reactors; /* its address names the io_device */
static pthread_mutex_t g_lanes_lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t g_first_bound_ticks;

static void answer(struct rbd_io *io, int result)
{
    struct spdk_bdev_io *bdev_io = spdk_bdev_io_from_ctx(io);
    int type = SPDK_NVME_SCT_GENERIC, code;

    switch (-result) {
    case 0:
        spdk_bdev_io_complete(bdev_io, SPDK_BDEV_IO_STATUS_SUCCESS);
        return;
    case EILSEQ:
        spdk_bdev_io_complete(bdev_io, SPDK_BDEV_IO_STATUS_MISCOMPARE);
        return;
    case EWITHDRAWN:
        type = SPDK_NVME_SCT_PATH;
        code = SPDK_NVME_SC_ASYMMETRIC_ACCESS_TRANSITION;
        break;
    case EROFS:
        code = NVME_SC_WRITE_PROTECTED;
        break;
    case ENOSPC:
    case EDQUOT:
        code = SPDK_NVME_SC_CAPACITY_EXCEEDED;
        break;
    case ERANGE:
        code = SPDK_NVME_SC_LBA_OUT_OF_RANGE;
        break;
    case ENOENT:
        code = SPDK_NVME_SC_NAMESPACE_NOT_READY;
        break;
    default:
        code = SPDK_NVME_SC_INTERNAL_DEVICE_ERROR;
    }
    spdk_bdev_io_complete_nvme_status(bdev_io, 0, type, code);
}

static void record_latency(struct rbd_io *io)
{
    struct spdk_bdev_io *bdev_io = spdk_bdev_io_from_ctx(io);
    struct rbd_counters *counters = &io->lane->counters;

    if (bdev_io->type != SPDK_BDEV_IO_TYPE_READ && bdev_io->type != SPDK_BDEV_IO_TYPE_WRITE)
        return;
    uint64_t units = (spdk_get_ticks() - spdk_bdev_io_get_submit_tsc(bdev_io)) / g_first_bound_ticks;
    unsigned bucket = units ? spdk_min(64 - __builtin_clzll(units), LATENCY_BUCKETS - 1) : 0;
    (bdev_io->type == SPDK_BDEV_IO_TYPE_READ ? counters->read_latency : counters->write_latency)[bucket]++;
}

void rbd_io_finish(struct rbd_io *io, int result)
{
    struct rbd_lane *lane = io->lane;
    struct rbd_drain *drain;

    record_latency(io);
    if (--lane->in_flight == 0) {
        while ((drain = SLIST_FIRST(&lane->drains))) {
            SLIST_REMOVE_HEAD(&lane->drains, link);
            spdk_for_each_channel_continue(drain->iterator, 0);
        }
    }
    answer(io, result);
}

static int poll_lease(void *arg)
{
    struct rbd_reactor *reactor = arg;
    struct rbd_io_queue waiting = STAILQ_HEAD_INITIALIZER(waiting);
    struct rbd_io *io, *next;
    bool valid = lease_is_valid();

    STAILQ_CONCAT(&waiting, &reactor->awaiting_lease);
    STAILQ_FOREACH_SAFE (io, &waiting, link, next) {
        if (valid || !io->lane->image->serving)
            rbd_io_finish(io, valid ? io->result : -EWITHDRAWN);
        else
            STAILQ_INSERT_TAIL(&reactor->awaiting_lease, io, link);
    }
    if (STAILQ_EMPTY(&reactor->awaiting_lease))
        spdk_poller_unregister(&reactor->lease_poller);
    return valid ? SPDK_POLLER_BUSY : SPDK_POLLER_IDLE;
}

void rbd_io_finish_under_lease(struct rbd_io *io, int result)
{
    struct rbd_reactor *reactor = io->lane->reactor;

    if (spdk_likely(lease_is_valid())) {
        rbd_io_finish(io, result);
        return;
    }
    /* A later renewal proves that nobody had taken over by now, so the answer will still be right. */
    io->result = result;
    STAILQ_INSERT_TAIL(&reactor->awaiting_lease, io, link);
    if (!reactor->lease_poller)
        reactor->lease_poller = SPDK_POLLER_REGISTER(poll_lease, reactor, LEASE_POLL_US);
}

static void dispatch(struct rbd_io *io)
{
    /* Every acknowledged write is already on the OSDs. */
    if (spdk_unlikely(spdk_bdev_io_from_ctx(io)->type == SPDK_BDEV_IO_TYPE_FLUSH))
        rbd_io_finish(io, 0);
    else if (!direct_submit(io))
        rbd_io_send_to_librbd(io);
}

static int objection(const struct rbd_image *image, struct rbd_io *io)
{
    enum spdk_bdev_io_type type = spdk_bdev_io_from_ctx(io)->type;

    if (!image->serving)
        return -EWITHDRAWN;
    if (image->faulty)
        return -ENOENT;
    if (type == SPDK_BDEV_IO_TYPE_FLUSH)
        return 0;
    if (image->spec.read_only && type != SPDK_BDEV_IO_TYPE_READ && type != SPDK_BDEV_IO_TYPE_COMPARE)
        return -EROFS;
    /* librbd would cut short a write that runs past the end of a shrunk image, and report success. */
    return io->offset + io->length > image->size_bytes ? -ERANGE : 0;
}

static void admit(struct rbd_io *io)
{
    struct rbd_lane *lane = io->lane;
    int refusal = objection(lane->image, io);

    if (spdk_unlikely(refusal)) {
        answer(io, refusal);
    } else if (spdk_unlikely(lane->image->holds)) {
        STAILQ_INSERT_TAIL(&lane->held, io, link);
    } else {
        lane->in_flight++;
        dispatch(io);
    }
}

struct reset {
    struct rbd_drain drain;
    struct rbd_io *io;
};

static void reset_drained(struct rbd_drain *drain)
{
    struct reset *reset = SPDK_CONTAINEROF(drain, struct reset, drain);

    answer(reset->io, 0);
    free(reset);
}

/* Ceph cannot call a request back, so a reset waits for all of them. SPDK holds new ones off meanwhile. */
static void start_reset(struct rbd_io *io)
{
    struct reset *reset = malloc(sizeof(*reset));

    if (!reset) {
        answer(io, -ENOMEM);
        return;
    }
    *reset = (struct reset){.drain.done = reset_drained, .io = io};
    rbd_image_drain(io->lane->image, &reset->drain);
}

static void buffer_ready(struct spdk_io_channel *channel, struct spdk_bdev_io *bdev_io, bool success)
{
    struct rbd_io *io = (struct rbd_io *)bdev_io->driver_ctx;

    if (success)
        admit(io);
    else
        answer(io, -ENOMEM);
}

void rbd_io_submit(struct spdk_io_channel *channel, struct spdk_bdev_io *bdev_io)
{
    struct rbd_io *io = (struct rbd_io *)bdev_io->driver_ctx;

    io->lane = spdk_io_channel_get_ctx(channel);
    if (spdk_unlikely(bdev_io->type == SPDK_BDEV_IO_TYPE_RESET)) {
        start_reset(io);
        return;
    }
    io->offset = bdev_io->u.bdev.offset_blocks * bdev_io->bdev->blocklen;
    io->length = bdev_io->u.bdev.num_blocks * bdev_io->bdev->blocklen;
    if (bdev_io->type == SPDK_BDEV_IO_TYPE_READ && spdk_unlikely(!bdev_io->u.bdev.iovs[0].iov_base))
        spdk_bdev_io_get_buf(bdev_io, buffer_ready, io->length);
    else
        admit(io);
}

bool rbd_io_type_supported(void *image, enum spdk_bdev_io_type type)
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

static void drain_lane(struct spdk_io_channel_iter *iterator)
{
    struct rbd_drain *drain = spdk_io_channel_iter_get_ctx(iterator);
    struct rbd_lane *lane = rbd_lane_at(iterator);

    drain->iterator = iterator;
    if (lane->in_flight)
        SLIST_INSERT_HEAD(&lane->drains, drain, link);
    else
        spdk_for_each_channel_continue(iterator, 0);
}

static void lanes_drained(struct spdk_io_channel_iter *iterator, int status)
{
    struct rbd_drain *drain = spdk_io_channel_iter_get_ctx(iterator);

    drain->done(drain);
}

void rbd_image_drain(struct rbd_image *image, struct rbd_drain *drain)
{
    spdk_for_each_channel(&image->lanes, drain_lane, drain, lanes_drained);
}

static void readmit_lane(struct spdk_io_channel_iter *iterator)
{
    struct rbd_io_queue held = STAILQ_HEAD_INITIALIZER(held);
    struct rbd_io *io, *next;

    STAILQ_CONCAT(&held, &rbd_lane_at(iterator)->held);
    STAILQ_FOREACH_SAFE (io, &held, link, next)
        admit(io);
    spdk_for_each_channel_continue(iterator, 0);
}

static void lanes_readmitted(struct spdk_io_channel_iter *iterator, int status)
{
}

void rbd_image_readmit(struct rbd_image *image)
{
    if (!image->closing)
        spdk_for_each_channel(&image->lanes, readmit_lane, NULL, lanes_readmitted);
}

void rbd_image_hold(struct rbd_image *image)
{
    image->holds++;
}

void rbd_image_release(struct rbd_image *image)
{
    if (--image->holds == 0)
        rbd_image_readmit(image);
}

static void add_counters(struct rbd_counters *sum, const volatile struct rbd_counters *part)
{
    sum->librbd_ios += part->librbd_ios;
    sum->direct_ios += part->direct_ios;
    for (int i = 0; i < LATENCY_BUCKETS; i++) {
        sum->read_latency[i] += part->read_latency[i];
        sum->write_latency[i] += part->write_latency[i];
    }
}

/* Reads the reactors' counters as they run: each is one aligned word, and a message per lane would be slow. */
void rbd_image_read_counters(struct rbd_image *image, struct rbd_counters *sum)
{
    struct rbd_lane *lane;

    pthread_mutex_lock(&g_lanes_lock);
    *sum = image->retired_counters;
    LIST_FOREACH (lane, &image->lanes, link)
        add_counters(sum, &lane->counters);
    pthread_mutex_unlock(&g_lanes_lock);
}

static int create_lane(void *lanes, void *context)
{
    struct rbd_lane *lane = context;
    struct spdk_io_channel *reactor = spdk_get_io_channel(&g_reactors);

    if (!reactor)
        return -ENOMEM;
    lane->image = SPDK_CONTAINEROF(lanes, struct rbd_image, lanes);
    lane->reactor = spdk_io_channel_get_ctx(reactor);
    STAILQ_INIT(&lane->held);
    pthread_mutex_lock(&g_lanes_lock);
    LIST_INSERT_HEAD(&lane->image->lanes, lane, link);
    pthread_mutex_unlock(&g_lanes_lock);
    return 0;
}

static void destroy_lane(void *lanes, void *context)
{
    struct rbd_lane *lane = context;

    pthread_mutex_lock(&g_lanes_lock);
    add_counters(&lane->image->retired_counters, &lane->counters);
    LIST_REMOVE(lane, link);
    pthread_mutex_unlock(&g_lanes_lock);
    direct_lane_destroy(&lane->direct);
    spdk_put_io_channel(spdk_io_channel_from_ctx(lane->reactor));
}

void rbd_image_register_lanes(struct rbd_image *image)
{
    spdk_io_device_register(&image->lanes, create_lane, destroy_lane, sizeof(struct rbd_lane), image->spec.name);
}

static int create_reactor(void *device, void *context)
{
    struct rbd_reactor *reactor = context;

    STAILQ_INIT(&reactor->awaiting_lease);
    reactor->completions = mailbox_open();
    return reactor->completions ? 0 : -ENOMEM;
}

static void destroy_reactor(void *device, void *context)
{
    struct rbd_reactor *reactor = context;

    direct_reactor_destroy(&reactor->direct);
    mailbox_close(reactor->completions);
}

void rbd_io_init(void)
{
    g_first_bound_ticks = spdk_get_ticks_hz() * LATENCY_FIRST_BOUND_US / SPDK_SEC_TO_USEC;
    spdk_io_device_register(&g_reactors, create_reactor, destroy_reactor, sizeof(struct rbd_reactor), "rbd");
}

void rbd_io_fini(void)
{
    spdk_io_device_unregister(&g_reactors, NULL);
}
