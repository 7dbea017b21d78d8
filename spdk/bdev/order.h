/*
 * Makes overlapping changes to an image take effect in the order of their admission, whatever their host, reactor or
 * engine: a change waits until Ceph has answered the earlier ones that it overlaps. A read waits only for orphans, the
 * changes that were under way when their host may have gone.
 *
 * The image is cut into regions, which share a fixed number of buckets. A command claims its range by joining the
 * buckets of its regions. In each it follows the latest claim that is in its way, and looks further back only when that
 * one leaves, so a long line for one range costs little. Any thread may call.
 */
#pragma once

#include "spdk/queue.h"

#include <stdint.h>

#include "util/spin_lock.h"

#define ORDER_BUCKETS 64                 /* a set of them is one word */
#define ORDER_REGION_BYTES (1024 * 1024) /* a read or a write is in at most two */

/* Bytes from `start` up to, and without, `end`. */
struct range {
    uint64_t start, end;
};

struct claim_place {
    struct claim *claim;
    TAILQ_ENTRY(claim_place) entry;
    bool follows;
    LIST_ENTRY(claim_place) follower_entry;
    LIST_HEAD(, claim_place) followers;
};

struct claim {
    /* Set by its owner. A read has only `read`, and a copy has both. */
    struct range changed, read;
    void (*turn_came)(struct claim *claim); /* on the thread that ended the last claim in its way */

    uint64_t buckets; /* 0 while it is in none */
    uint64_t generation;
    atomic_uint blockers; /* the places at which it follows another */
    struct claim *next_released;
    struct claim_place *places, few_places[2];
};

struct order_bucket {
    _Alignas(64) spin_lock_t lock;
    _Atomic uint64_t oldest_generation; /* of its first claim, so that most reads need not take the lock */
    struct range hull;                  /* covers all its claims, so that a sequential writer need not look at each */
    TAILQ_HEAD(claim_places, claim_place) places;
};

struct order {
    struct order_bucket buckets[ORDER_BUCKETS];
    _Atomic uint64_t generation; /* claims of earlier ones are orphans */
};

enum order_outcome {
    ORDER_NOW,
    ORDER_LATER, /* `turn_came` will be called, perhaps before this is returned */
    ORDER_NO_MEMORY,
};

void order_init(struct order *order);

enum order_outcome order_enter(struct order *order, struct claim *claim);

/* For a claim that was told to wait. True if `turn_came` will now never be called; it must still leave. */
bool order_stop_waiting(struct claim *claim);

/* Calls `visit` for the earlier claims that are in its way, under a lock, and perhaps more than once for each. */
void order_visit_blockers(struct order *order, struct claim *claim,
                          void (*visit)(struct claim *earlier, const struct claim *claim));

/* Once nothing that was done under the claim can still take effect. */
void order_leave(struct order *order, struct claim *claim);

/* From now on, reads wait for the changes that have entered so far. */
void order_orphan_all(struct order *order);
