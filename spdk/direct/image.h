/* What the direct engine's threads share about one image. */
#pragma once

#include "direct/ancestry.h"
#include "direct/direct.h"
#include "direct/gate.h"
#include "rbd/watch.h"

/* Takeovers and images that are hardly used never pay for a grant. */
#define REQUESTS_BEFORE_GRANT 8

/* Fixed once open. */
struct direct_layout {
    uint8_t order; /* an object has 2^order bytes */
    struct object_set objects;
    struct ceph_address address; /* of the image's librbd client */
};

/* What a look at the header found. It never changes. */
struct direct_view {
    uint64_t header_changes;               /* it is current while this equals the count in the signals */
    const char *obstacle, *write_obstacle; /* why librbd gets all I/O, or all writes */
    bool failed;
    uint64_t size_bytes;
    struct inheritance inheritance;
    struct ceph_session *session;
};

/* Leave to write direct, and to answer for missing objects: we hold the lock, and these are the image's snapshots. */
struct write_grant {
    uint64_t stamp; /* it is valid while this equals `disturbances` in the signals */
    struct snap_context *snaps;
    struct object_table *objects; /* it learns only from what is read or done after the grant is published */
};

/* Only the keeper changes the pointers. What they point to stays in memory until the reading reactor next polls. */
struct direct_published {
    _Atomic(const struct direct_view *) view;
    _Atomic(struct write_grant *) grant;
    atomic_bool grant_failed;
    /*
     * A clone's objects that hosts have deallocated whole. librbd keeps these, empty, as long as there is a parent. If
     * one is missing, librbd has heard of a flatten before we have, and the parent's data is not what it holds.
     */
    struct object_bits trimmed;
};

/* Any thread raises them. They take effect on the reactors at once, and reach the keeper by a letter. */
struct direct_signals {
    _Atomic uint64_t header_changes, disturbances;
    atomic_uint events; /* a bit for each enum gate_event */
    atomic_uint requests_without_grant;
    atomic_bool posted;
    struct letter letter;
    bool heeded; /* the app thread's: the keeper has started */
};

/* lock.c's, which its jobs share with librados's thread. */
struct direct_lock {
    struct header_listener listener;
    rbd_image_t handle;               /* that last took it by hand; for the keeper's jobs */
    uint64_t next_takeover_ms;        /* for those too */
    _Atomic uint64_t next_unasked_ms; /* when we may take a free lock that no write has asked for */
    bool exclusive, read_only;
    atomic_bool by_hand; /* librbd no longer takes or gives up the lock by itself */
    atomic_bool acquiring;
};

/* map_loader.c's. All but the flags belong to whoever has set `busy`. */
struct map_loader {
    atomic_bool busy;
    atomic_bool distrusts_map; /* a rebuild may be turning dirty objects clean */
    struct job job;
    struct object_table *table;
    uint64_t object;
};

/* holes.c's, on the app thread. */
struct hole_checker {
    STAILQ_HEAD(, hole) waiting, batch;
    struct job job; /* which has the batch */
};

struct direct_image {
    struct rbd_image *image;
    struct direct_layout layout;
    struct direct_published published;
    struct direct_signals signals;
    struct direct_lock lock;
    struct map_loader loader;
    struct hole_checker holes;
    struct ancestry ancestry; /* the inspections' */
    struct barrier *barrier;
    struct keeper *keeper; /* the app thread's */
};

/* Tells the keeper, and does no more. */
static inline void direct_signal(struct direct_image *direct, enum gate_event event)
{
    direct->signals.events |= 1u << event;
    if (!atomic_exchange(&direct->signals.posted, true))
        post_to_app_thread(&direct->signals.letter);
}

/*
 * Also stops new direct writes. A grant that is being made either gets its stamp before this, and is void, or after
 * the event's bit is set, and the keeper takes the event before it publishes the grant.
 */
static inline void direct_disturb(struct direct_image *direct, enum gate_event event)
{
    direct->signals.events |= 1u << event;
    direct->signals.disturbances++;
    direct_signal(direct, GATE_GRANT_VOIDED);
}

/* Also stops new direct reads. */
static inline void direct_header_changed(struct direct_image *direct)
{
    direct->signals.header_changes++;
    direct_disturb(direct, GATE_HEADER_CHANGED);
}

static inline struct write_grant *valid_grant(const struct direct_image *direct)
{
    struct write_grant *grant = direct->published.grant;

    return grant && grant->stamp == direct->signals.disturbances ? grant : NULL;
}

/* On a reactor, for a request that a grant would have made cheaper. */
static inline void direct_miss_grant(struct direct_image *direct)
{
    const struct direct_view *view = direct->published.view;

    if (!view->obstacle && !view->write_obstacle &&
        ++direct->signals.requests_without_grant % REQUESTS_BEFORE_GRANT == 0)
        direct_signal(direct, GATE_GRANT_WANTED);
}

static inline uint64_t first_object(const struct direct_image *direct, const struct rbd_request *request)
{
    return request->offset >> direct->layout.order;
}

static inline uint64_t last_object(const struct direct_image *direct, const struct rbd_request *request)
{
    return (request->offset + request->length - 1) >> direct->layout.order;
}
