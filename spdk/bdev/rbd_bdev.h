/* An RBD image as an SPDK block device. */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/bdev_module.h"

#include "bdev/limits.h"
#include "bdev/order.h"
#include "direct/direct.h"
#include "util/object_bits.h"

#define LATENCY_FIRST_BOUND_US 64 /* each further bound is twice the one before */
#define LATENCY_BUCKETS 18

struct rbd_bdev_spec {
    char *name;
    struct spdk_uuid uuid;
    uint32_t block_size;
    bool read_only, direct;
    bool exclusive; /* keep the image's lock for as long as it is served, whoever asks for it */
};

/* Each has one writer, and is read from the app thread as it runs. */
struct rbd_counters {
    _Atomic uint64_t librbd_ios, direct_ios, waiting;
    _Atomic uint64_t changes; /* commands that would change data, counted as they arrive */
    _Atomic uint64_t latency[DIRECTION_COUNT][LATENCY_BUCKETS];
};

/* room.c's. */
struct room {
    atomic_uint waiting, acquires;    /* commands that wait for room; Reservation Acquires under way */
    atomic_bool watched, stirred;     /* by the app thread; it has to look at the lanes */
    _Atomic uint32_t known_to_librbd; /* of the changes in the pool's fullness */

    /* The app thread's. */
    uint64_t seen_generation;
    bool fetching_map;
    struct job map_job;
    struct letter letter;
    LIST_ENTRY(room) entry;
};

/* What admission shares between the reactors. Only the app thread changes `serving` and `holds`. */
struct admission {
    struct order order;
    struct limits limits;
    atomic_bool serving;
    _Atomic uint64_t withdrawn_ns; /* when it last stopped serving */
    atomic_uint holds;
    struct reason_counts reasons;
    /* The latest failure of a command that was neither its host's fault nor a path's. */
    atomic_int last_error;
    _Atomic uint64_t last_error_ms;
    struct room room;
};

/* copy_up.c's. Fixed once open, but for the bits. */
struct copy_ups {
    uint64_t object_bytes, stripe_count;
    struct object_bits done; /* of a clone: written since it was opened */
};

/* size.c's. */
struct size_follower {
    struct letter letter;
    atomic_bool posted;
    bool auto_resize, reading, stale;
    bool shrunk; /* the last change of size */
    struct job job;
};

/* usage.c's. */
struct usage {
    _Atomic uint64_t unused_bytes;      /* reactors read it; 0 while unknown */
    uint64_t taken_ns, ios, size_bytes; /* when it was last handed out to be measured, and its state then */
};

/* It belongs to the app thread, but for the parts that say otherwise. */
struct rbd_bdev {
    struct admission admission;

    /* Fixed once open. */
    struct spdk_bdev bdev;
    struct rbd_bdev_spec spec;
    struct rbd_image image;
    struct direct_image *direct; /* NULL if it can never go direct */
    const char *direct_obstacle; /* and why */
    struct copy_ups copy_ups;
    uint64_t data_pool;
    void *extension; /* of the application: see serve.h */

    struct size_follower size;
    struct usage usage;
    struct handover *withdrawal; /* serve.c's: the latest, until it ends */
    bool closing;
    struct job close_job;

    /* Guarded by a lock in lane.c. */
    LIST_HEAD(, lane) lanes;
    struct rbd_counters closed_lanes;
};

extern struct spdk_bdev_module g_rbd_module;

/* NULL if the bdev is NULL or not one of ours. */
static inline struct rbd_bdev *rbd_bdev_of(const struct spdk_bdev *bdev)
{
    return bdev && bdev->module == &g_rbd_module ? bdev->ctxt : NULL;
}

/* Any thread. */
static inline void rbd_bdev_count(struct rbd_bdev *rbd, enum reason reason)
{
    reason_count(&rbd->admission.reasons, reason, rbd->image.spec.rbd_name);
}
