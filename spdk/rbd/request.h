/* What both engines take: one operation on one range of an image. */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/queue.h"

#include "util/mailbox.h"
#include "util/reason.h"

#define ENGINE_STATE_BYTES 528
#define NO_COPY_UP UINT64_MAX
#define EWITHDRAWN EREMCHG /* this gateway does not serve the image */

enum rbd_operation {
    RBD_READ,
    RBD_COMPARE, /* -EILSEQ if the image differs from `expected` */
    RBD_WRITE,
    RBD_COMPARE_AND_WRITE,
    RBD_ZERO,
    RBD_COPY,
    RBD_SURVEY, /* of a copy's source, for no engine: see bdev/copy.h */
};

struct rbd_image;

struct rbd_buffers {
    const struct iovec *iovs;
    int count;
};

/* It belongs to its reactor, or to the one thread that the reactor has passed it to. */
struct rbd_request {
    enum rbd_operation operation;
    uint64_t offset, length, source_offset; /* bytes */
    struct rbd_image *source; /* of a copy that is to leave holes; NULL for a plain one within the image */
    /* With a source. Runs in a job between the read and the write, which it prevents by returning -errno. */
    int (*check_source)(struct rbd_image *source, struct rbd_request *request);
    struct rbd_buffers data, expected;
    const uint32_t *data_crc; /* if it is known already: of a write, or of a read once that is done */
    bool deallocates;         /* of a zeroing: it is a Deallocate, not a Write Zeroes */
    uint64_t copy_up_at;      /* unless NO_COPY_UP, librbd is only to copy up the object that has this offset */
    void (*done)(struct rbd_request *request);
    struct mailbox *home; /* of its reactor, where `done` is called */

    /* The outcome. */
    int result;           /* 0 or -errno */
    enum reason declined; /* the engine gave up, and none of its attempts can still take effect */
    bool resent;
    bool voided_by_map;  /* it is declined, and only an OSD with a recent map is sure to drop the copy that was sent */
    bool needs_lease;    /* the answer may not have come from an OSD: see lease.h */
    bool needs_presence; /* the answer would be the same if the image were gone: see presence.h */
    /* What a copy has read, if its write found no room. A part may have been written over its source. The owner frees
     * it. */
    void *copied;

    /* For whoever has it now. */
    struct letter letter;
    STAILQ_ENTRY(rbd_request) entry;
    _Alignas(8) uint8_t engine_state[ENGINE_STATE_BYTES];
};

STAILQ_HEAD(rbd_request_queue, rbd_request);

/* `context` is what the engine's header names. Both run on the request's reactor. */
struct rbd_engine {
    /* Takes the request, or returns why not. */
    enum reason (*submit)(void *context, struct rbd_request *request);
    /* Declines what it has taken and not yet passed on. */
    void (*recall)(void *context);
};

static inline bool rbd_changes_data(enum rbd_operation operation)
{
    return operation != RBD_READ && operation != RBD_COMPARE && operation != RBD_SURVEY;
}

static inline bool rbd_found_no_room(int result)
{
    return result == -ENOSPC || result == -EDQUOT;
}

/* Any thread. Calls `done` on the request's reactor. */
void rbd_request_send_home(struct rbd_request *request);
