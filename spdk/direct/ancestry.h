/*
 * The snapshots that clones inherit from. What one holds never changes, so all clones of it share one record. A
 * snapshot whose own parent changes, by a flatten, gets a new record.
 */
#pragma once

#include "spdk/queue.h"

#include "direct/object_table.h"
#include "osd/message.h"
#include "rbd/generation.h"

/* Fixed once it is made, but for what the table learns. */
struct ancestor {
    uint64_t number; /* no other ever has it */
    struct inheritance {
        struct ancestor *parent; /* NULL with an overlap: only librbd can read that */
        uint64_t overlap;        /* in bytes */
    } inheritance;
    uint64_t stripe_unit, stripe_count, stripes_per_object;
    struct object_table *table;
    struct object_set objects;
    struct generation generation;
    const struct ceph_session *session;
    _Atomic uint64_t data_bytes; /* at most; its maker sets that a little later */

    /* Under ancestry.c's lock. */
    unsigned references;
    LIST_ENTRY(ancestor) entry;
};

/* A clone's. Starts zeroed. */
struct ancestry {
    SLIST_HEAD(, held_ancestor) held; /* the parents that it has had while open: reads may still be using any */
    struct ancestor *parent;          /* the last that was found */
    atomic_bool is_outdated;          /* any thread has seen that a snapshot in that one's line is no longer kept */
};

/* Blocks. Reads the image's line from the headers. Leaves `found` alone if the direct path cannot follow it. */
void ancestry_read(struct ancestry *ancestry, rados_t rados, struct ceph_session *session,
                   const struct generation *image, struct inheritance *found);
void ancestry_free(struct ancestry *ancestry);

/* Where some inherited bytes lie, as far as is known. */
struct source {
    struct ancestor *ancestor; /* NULL if they are zeros */
    uint64_t object, offset, length;
};

/* For the first of these bytes of the image, and as many more as lie with it. */
struct source ancestry_locate(struct inheritance inheritance, uint64_t offset, uint64_t length);
