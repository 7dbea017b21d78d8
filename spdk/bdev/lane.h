/* A bdev's part of one reactor, and the commands on it. All of these belong to that reactor. */
#pragma once

#include "bdev/rbd_bdev.h"
#include "util/alarm.h"
#include "util/shares.h"

/* The driver's part of a struct spdk_bdev_io. */
struct rbd_io {
    struct lane *lane;
    struct copy *copy; /* NULL unless it goes in steps: see copy.h */
    struct claim claim;
    enum {
        WAITS_FOR_NOTHING,
        WAITS_FOR_TURN,
        WAITS_FOR_RELEASE, /* of the holds */
        WAITS_FOR_LIMIT,
        WAITS_FOR_ROOM,  /* in its pool */
        WAITS_FOR_PROOF, /* of its answer: the lease, or the image's presence */
    } waits;
    TAILQ_ENTRY(rbd_io) entry;
    uint64_t start_ns;                /* that it has booked under the limits */
    atomic_bool hinders_deallocation; /* set from any reactor: see room.h */

    /* dispatch.c's. */
    void (*dispatched)(struct rbd_io *io, int result);
    struct share share; /* of librbd's memory */
    uint64_t dispatched_end, change_stamp;
    uint8_t lock_attempts;
    bool piece_refused; /* for want of room */
    bool cohort;        /* in its lane's `sent` */
    struct rbd_request request;
};

TAILQ_HEAD(rbd_io_list, rbd_io);

/* Shared by all bdevs, so that descriptors do not follow images. */
struct reactor {
    struct mailbox *mailbox;
    struct alarm *alarm;
    struct rbd_io_list awaiting_proof;
    LIST_HEAD(, lane) throttled_lanes;
};

/* Lives in the caller's memory until `done` is called. */
struct drain {
    void (*done)(struct drain *drain);
    struct spdk_io_channel_iter *iterator;
    SLIST_ENTRY(drain) entry;
};

/*
 * The commands that the engines have, in two cohorts. New ones join one while the other runs out, and then the two
 * swap. That shows a command that is stuck without a list of them all.
 */
struct sent_commands {
    uint32_t count[2];
    bool joining;
    _Atomic uint64_t since_ms; /* one of them has been out at least since then; 0 if there is none */
};

struct lane {
    struct rbd_bdev *rbd;
    struct spdk_thread *owner;
    struct reactor *reactor;
    struct direct_lane *direct; /* NULL if the image can never go direct */
    uint32_t admitted;          /* and not yet answered */
    struct rbd_io_list waiting; /* for their turn, a release or room */
    struct rbd_io_list throttled[DIRECTION_COUNT];
    bool is_throttled;
    struct rbd_io_list awaiting_share;
    struct sent_commands sent;
    SLIST_HEAD(, drain) drains;
    struct rbd_counters counters;
    LIST_ENTRY(lane) entry, throttled_entry;
};

/* Cheaper than an atomic addition, and enough for a counter with one writer. */
static inline void counter_add(_Atomic uint64_t *counter, int64_t amount)
{
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + amount, memory_order_relaxed);
}

/* App thread. Each reactor's alarm calls `on_alarm` with its struct reactor. */
void lanes_init(void (*on_alarm)(void *reactor));
void lanes_fini(void);

/* App thread. A bdev's `lanes` field names its io_device. */
void lanes_open(struct rbd_bdev *rbd);
void lanes_close(struct rbd_bdev *rbd, void (*done)(void *lanes));
void lanes_sum_counters(struct rbd_bdev *rbd, struct rbd_counters *sum);

/* Calls `visit` on each lane's reactor. */
void lanes_visit(struct rbd_bdev *rbd, void (*visit)(struct lane *lane));

/* Stop new commands first. Calls back on the calling SPDK thread once each lane has been without any. */
void lanes_wait_until_empty(struct rbd_bdev *rbd, struct drain *drain);

void lane_note_answer(struct lane *lane);

/* As a command goes to the engines, and as it comes back. */
void lane_note_sent(struct rbd_io *io);
void lane_note_returned(struct rbd_io *io);

/* Any thread. Whether the engines still have a command that they got before then, by coarse_now_ms(). */
bool lanes_have_command_from_before(struct rbd_bdev *rbd, uint64_t time_ms);
