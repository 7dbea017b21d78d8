/* A reactor's part: sends what may go direct, redoes through librbd what fails, and learns from librbd's writes. */
#include "direct/gate.h"

#include "spdk/env.h"
#include "spdk/likely.h"

/* librbd keeps an image's access and modification times, to the minute, so it has to see a request that often. */
#define LIBRBD_VISIT_SEC 60

static void flush_queue(void *queue)
{
    osd_queue_flush(queue);
}

/* The message arrives when the reactor has read all that the hosts have sent, and before any that ends the queue. */
static void wake_reactor(struct osd_queue *queue)
{
    spdk_thread_send_msg(spdk_get_thread(), flush_queue, queue);
}

static int poll_queue(void *queue)
{
    return osd_queue_poll(queue) ? SPDK_POLLER_BUSY : SPDK_POLLER_IDLE;
}

static bool start_queue(struct rbd_reactor *reactor)
{
    struct direct_reactor *direct = &reactor->direct;

    if (!(direct->queue = osd_queue_create(wake_reactor)))
        return false;
    if (spdk_interrupt_mode_is_enabled())
        direct->interrupt = SPDK_INTERRUPT_REGISTER(osd_queue_fd(direct->queue), poll_queue, direct->queue);
    else
        direct->poller = SPDK_POLLER_REGISTER(poll_queue, direct->queue, 0);
    if (!direct->interrupt && !direct->poller)
        direct_reactor_destroy(direct);
    return direct->queue;
}

void direct_reactor_destroy(struct direct_reactor *reactor)
{
    spdk_interrupt_unregister(&reactor->interrupt);
    spdk_poller_unregister(&reactor->poller);
    if (reactor->queue)
        osd_queue_destroy(reactor->queue);
    reactor->queue = NULL;
}

static bool find_sender(struct rbd_lane *lane)
{
    const struct direct_gate *gate = &lane->image->direct;

    if (lane->reactor->direct.queue || start_queue(lane->reactor))
        lane->direct.sender = osd_sender_get(lane->reactor->direct.queue, gate->session, &gate->address);
    return lane->direct.sender;
}

void direct_lane_destroy(struct direct_lane *lane)
{
    if (lane->sender)
        osd_sender_put(lane->sender);
}

/* Returns whether the missing object reads as zeros. A flatten may have ended since the OSD looked. */
static bool read_absent_object(struct rbd_io *io, struct osd_op *op)
{
    struct direct_gate *gate = &io->lane->image->direct;

    /* With the lock, librbd answers from its object map. For a clone it goes to the parent. */
    if (gate->has_parent || gate_grant(gate))
        object_bits_assign(&gate->absent, op->object, op->object, true);
    if (io->direct.had_parent || gate->has_parent || gate->readable_at != gate->header_changes)
        return false;
    span_zero(op->data);
    return true;
}

static void piece_done(struct osd_request *request, int result)
{
    struct rbd_io *io = SPDK_CONTAINEROF(request, struct direct_piece, request)->io;
    struct rbd_lane *lane = io->lane;
    bool write = request->op.snaps;

    if (spdk_unlikely(result < 0))
        io->direct.redo |= write || result != -ENOENT || !read_absent_object(io, &request->op);
    if (--io->direct.pending > 0)
        return;
    if (write)
        end_direct_write(io);
    if (spdk_unlikely(io->direct.redo)) {
        rbd_io_send_to_librbd(io);
    } else {
        lane->counters.direct_ios++;
        rbd_io_finish(io, 0);
    }
}

static bool send_pieces(struct rbd_io *io, const struct snap_context *snaps)
{
    const struct direct_gate *gate = &io->lane->image->direct;
    const struct spdk_bdev_io_block_params *params = &spdk_bdev_io_from_ctx(io)->u.bdev;
    uint64_t object_bytes = UINT64_C(1) << gate->order;

    io->direct.pending = 0;
    io->direct.redo = false;
    io->direct.had_parent = gate->has_parent;
    for (uint64_t sent = 0; sent < io->length;) {
        struct direct_piece *piece = &io->direct.pieces[io->direct.pending];
        uint64_t offset = (io->offset + sent) & (object_bytes - 1);
        struct span data = {params->iovs, sent, spdk_min(io->length - sent, object_bytes - offset)};

        piece->io = io;
        piece->request.op = (struct osd_op){&gate->objects, (io->offset + sent) >> gate->order, offset, data, snaps};
        /* The host's data digest is the CRC that the OSD checks, so the data is guarded all the way. */
        if (snaps && params->has_crc32c && data.length == io->length)
            piece->request.op.data_crc = &params->crc32c;
        piece->request.done = piece_done;
        if (spdk_unlikely(!osd_submit(io->lane->direct.sender, &piece->request))) {
            io->direct.redo = true;
            break;
        }
        io->direct.pending++;
        sent += data.length;
    }
    return io->direct.pending > 0;
}

static bool is_librbds_turn(struct rbd_io *io, bool write)
{
    uint64_t now = spdk_bdev_io_get_submit_tsc(spdk_bdev_io_from_ctx(io));
    uint64_t *next = &io->lane->direct.next_librbd_ticks[write];

    if (spdk_likely(now < *next))
        return false;
    bool first = *next == 0;
    *next = now + LIBRBD_VISIT_SEC * spdk_get_ticks_hz();
    return !first;
}

bool direct_submit(struct rbd_io *io)
{
    enum spdk_bdev_io_type type = spdk_bdev_io_from_ctx(io)->type;
    struct rbd_lane *lane = io->lane;
    struct direct_gate *gate = &lane->image->direct;
    const struct write_grant *grant = NULL;
    uint64_t first = first_object(io), last = last_object(io);

    if (gate->readable_at != gate->header_changes || io->offset + io->length > gate->size_bytes ||
        last - first >= SPDK_COUNTOF(io->direct.pieces))
        return false;
    if (type == SPDK_BDEV_IO_TYPE_WRITE) {
        grant = gate_grant(gate);
        if (!grant || !object_bits_test(&grant->prepared, first) || !object_bits_test(&grant->prepared, last))
            return false;
    } else if (type != SPDK_BDEV_IO_TYPE_READ || object_bits_test(&gate->absent, first) ||
               object_bits_test(&gate->absent, last)) {
        return false;
    }
    if (is_librbds_turn(io, grant) || (!lane->direct.sender && !find_sender(lane)) ||
        !send_pieces(io, grant ? grant->snaps : NULL))
        return false;
    if (grant) {
        begin_direct_write(io);
        object_bits_assign(&gate->absent, first, last, false); /* a read may have overtaken the first write */
    }
    return true;
}

static bool is_discard(struct rbd_io *io)
{
    enum spdk_bdev_io_type type = spdk_bdev_io_from_ctx(io)->type;

    return type == SPDK_BDEV_IO_TYPE_UNMAP || type == SPDK_BDEV_IO_TYPE_WRITE_ZEROES;
}

static void forget_discarded(struct rbd_io *io)
{
    struct direct_gate *gate = &io->lane->image->direct;
    struct write_grant *grant = gate_grant(gate);

    if (io->length >> gate->order)
        gate->whole_object_discards++;
    if (grant)
        object_bits_assign(&grant->prepared, first_object(io), last_object(io), false);
}

static void discard_may_start(struct write_drain *drain)
{
    struct rbd_io *io = SPDK_CONTAINEROF(drain, struct rbd_io, direct.drain);

    io->direct.resume(io, 0);
}

void direct_before_librbd(struct rbd_io *io, void (*resume)(struct rbd_io *io, int result))
{
    const struct direct_gate *gate = &io->lane->image->direct;
    const struct write_grant *grant = gate_grant(gate);

    io->direct.lock_attempts = 0;
    io->direct.grant_stamp = grant ? grant->stamp : 0;
    io->direct.whole_object_discards = gate->whole_object_discards;
    if (gate->enabled && is_discard(io) && io->length > 0) {
        forget_discarded(io);
        if (gate->may_be_writing) {
            io->direct.resume = resume;
            io->direct.drain = (struct write_drain){first_object(io), last_object(io), discard_may_start};
            drain_direct_writes(io->lane->image, &io->direct.drain);
            return;
        }
    }
    resume(io, 0);
}

void direct_after_librbd(struct rbd_io *io, int result)
{
    struct rbd_image *image = io->lane->image;
    struct direct_gate *gate = &image->direct;
    enum spdk_bdev_io_type type = spdk_bdev_io_from_ctx(io)->type;

    if (!gate->enabled || type == SPDK_BDEV_IO_TYPE_READ || io->length == 0)
        return;
    if (is_discard(io)) {
        forget_discarded(io);
        return;
    }
    object_bits_assign(&gate->absent, first_object(io), last_object(io), false);
    if (type != SPDK_BDEV_IO_TYPE_WRITE || result < 0 || !gate->wants_grant)
        return;
    struct write_grant *grant = gate_grant(gate);
    if (!grant) {
        if (++gate->writes_without_grant == WRITES_BEFORE_GRANT)
            gate_poke(image);
    } else if (grant->stamp == io->direct.grant_stamp &&
               gate->whole_object_discards == io->direct.whole_object_discards) {
        object_bits_assign(&grant->prepared, first_object(io), last_object(io), true);
    }
}
