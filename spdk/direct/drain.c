/* Waits for the direct writes to some of an image's objects. Later ones do not count, so the wait always ends. */
#include "direct/gate.h"

static bool concerns(const struct write_drain *drain, const struct rbd_io *io)
{
    return io->direct.write_number <= drain->last_write_number && first_object(io) <= drain->last_object &&
           last_object(io) >= drain->first_object;
}

void begin_direct_write(struct rbd_io *io)
{
    struct direct_lane *lane = &io->lane->direct;

    io->direct.write_number = ++lane->last_write_number;
    LIST_INSERT_HEAD(&lane->writes, io, direct.write_link);
}

void end_direct_write(struct rbd_io *io)
{
    struct write_drain *drain, *next;

    LIST_REMOVE(io, direct.write_link);
    LIST_FOREACH_SAFE (drain, &io->lane->direct.drains, link, next) {
        if (concerns(drain, io) && --drain->pending == 0) {
            LIST_REMOVE(drain, link);
            spdk_for_each_channel_continue(drain->iterator, 0);
        }
    }
}

static void drain_lane(struct spdk_io_channel_iter *iterator)
{
    struct write_drain *drain = spdk_io_channel_iter_get_ctx(iterator);
    struct direct_lane *lane = &rbd_lane_at(iterator)->direct;
    struct rbd_io *io;

    drain->iterator = iterator;
    drain->last_write_number = lane->last_write_number;
    drain->pending = 0;
    LIST_FOREACH (io, &lane->writes, direct.write_link)
        drain->pending += concerns(drain, io);
    if (drain->pending)
        LIST_INSERT_HEAD(&lane->drains, drain, link);
    else
        spdk_for_each_channel_continue(iterator, 0);
}

static void lanes_drained(struct spdk_io_channel_iter *iterator, int status)
{
    struct write_drain *drain = spdk_io_channel_iter_get_ctx(iterator);

    drain->done(drain);
}

void drain_direct_writes(struct rbd_image *image, struct write_drain *drain)
{
    spdk_for_each_channel(&image->lanes, drain_lane, drain, lanes_drained);
}
