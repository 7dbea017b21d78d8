/*
 * The I/O path. A request passes the image's gate, is counted in its lane, goes to an OSD or to librbd, and comes
 * back to its reactor:  rbd_io_submit -> admit -> dispatch -> direct_submit, rbd_io_send_to_librbd -> rbd_io_finish.
 */
#pragma once

#include "bdev/image.h"
#include "util/mailbox.h"

STAILQ_HEAD(rbd_io_queue, rbd_io);

/* One per reactor, shared by all images, so that descriptors do not follow images. */
struct rbd_reactor {
    struct mailbox *completions;
    struct rbd_io_queue awaiting_lease;
    struct spdk_poller *lease_poller;
    struct direct_reactor direct;
};

/* One per image and reactor. Only that reactor writes to it. */
struct rbd_lane {
    struct rbd_image *image;
    struct rbd_reactor *reactor;
    uint32_t in_flight;
    struct rbd_io_queue held;
    SLIST_HEAD(, rbd_drain) drains;
    struct direct_lane direct;
    struct rbd_counters counters;
    LIST_ENTRY(rbd_lane) link;
};

/* The driver's part of a struct spdk_bdev_io. */
struct rbd_io {
    struct rbd_lane *lane;
    uint64_t offset, length; /* bytes */
    STAILQ_ENTRY(rbd_io) link;

    /* librbd.c */
    struct letter completion;
    enum {
        RBD_STEP_MAIN,
        RBD_STEP_WRITE_COPY,
        RBD_STEP_FLUSH
    } step;
    int result;
    uint64_t zeroed;
    void *scratch;

    struct direct_io direct;
};

static inline struct rbd_lane *rbd_lane_at(struct spdk_io_channel_iter *iterator)
{
    return spdk_io_channel_get_ctx(spdk_io_channel_iter_get_channel(iterator));
}

void rbd_io_init(void);
void rbd_io_fini(void);

bool rbd_io_type_supported(void *image, enum spdk_bdev_io_type type);
void rbd_io_submit(struct spdk_io_channel *channel, struct spdk_bdev_io *bdev_io);

/* For an admitted request. Ends in rbd_io_finish(), on this reactor. */
void rbd_io_send_to_librbd(struct rbd_io *io);

/* Answers an admitted request; result is 0 or -errno. */
void rbd_io_finish(struct rbd_io *io, int result);

/* The same, but not before the lease is valid: for an answer that may not have come from an OSD. */
void rbd_io_finish_under_lease(struct rbd_io *io, int result);

void rbd_image_register_lanes(struct rbd_image *image);
void rbd_image_read_counters(struct rbd_image *image, struct rbd_counters *sum);

/* Lives in the caller's memory until `done` is called. */
struct rbd_drain {
    void (*done)(struct rbd_drain *drain);
    struct spdk_io_channel_iter *iterator;
    SLIST_ENTRY(rbd_drain) link;
};

/* Close the gate first. Calls back on the calling SPDK thread once each lane has been without requests in flight. */
void rbd_image_drain(struct rbd_image *image, struct rbd_drain *drain);

/* App thread. New requests wait at the gate until every hold is released. */
void rbd_image_hold(struct rbd_image *image);
void rbd_image_release(struct rbd_image *image);

/* App thread. Shows the gate to the waiting requests again, after a change to it. */
void rbd_image_readmit(struct rbd_image *image);
