/*
 * A Copy of any ranges of any open images. It is one command of its destination, and keeps its claim there from the
 * first step to the last. Each step passes the holds, the limits and the shares:
 *
 *   for each range:  a survey, which finds its holes  ->  a copy or a zeroing for each piece
 *
 * The source's reservations are checked between each read and its write. So a host that is preempted there, on any
 * gateway, gets nothing that was written afterwards, and the preemption need not wait.
 *
 * A source need not be served here. Without its lock, librbd has no object map and asks the OSDs, which have every
 * acknowledged write. No step enters a source's order, so copies in opposite directions cannot wait for each other.
 */
#pragma once

#include "bdev/copy_plan.h"
#include "bdev/lane.h"

#define ESOURCE ENOLINK /* a source cannot be read */
#define COPY_CELL_BYTES (1 << 20)

struct copy {
    /* Set by its owner. */
    struct copy_plan plan;
    /* On the reactor, before each step. NULL fails the copy. The bdev has to last until the reactor's loop goes on. */
    struct rbd_bdev *(*find_source)(struct copy *copy, uint32_t nsid);
    /* In a job, after each look at a source and before anything comes of it. Returns 0 or -errno. */
    int (*check_reader)(struct copy *copy, struct rbd_bdev *source);
    void (*done)(struct copy *copy, struct spdk_bdev_io *bdev_io);

    /* The present range, and where in the destination it begins and has got to. */
    uint32_t index;
    uint64_t start, at;
    bool surveyed;
    struct spdk_uuid surveyed_uuid;
    uint64_t piece_bytes;
    bool has_data[COPY_LONGEST_BYTES / COPY_CELL_BYTES + 1]; /* by the destination's cells, from the range's first */
};

/* Returns 0, after which `done` is called, or -errno. */
int copy_submit(struct spdk_bdev_desc *desc, struct spdk_io_channel *channel, struct copy *copy);

/* NULL unless it came from copy_submit(). */
struct copy *copy_of(struct spdk_bdev_io *bdev_io);

/* Makes the request the present step, again if that has been tried before. */
void copy_choose_step(struct rbd_io *io);

/* Of the present step, as by `find_source`. */
struct rbd_bdev *copy_find_source(struct rbd_io *io);

/* A source is held only around a step, so that no wait in admission keeps it from being closed. */
int copy_take_source(struct rbd_io *io);
void copy_drop_source(struct rbd_io *io);

/* Carries an RBD_SURVEY out, and calls the request's `done`. */
void copy_survey(struct rbd_io *io);

/* After a step has succeeded. False if that was the last. */
bool copy_advance(struct rbd_io *io);
