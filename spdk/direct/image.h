/* What the direct engine's threads share about one image. */
#pragma once

#include "direct/direct.h"
#include "direct/gate.h"
#include "util/object_bits.h"
#include "osd/message.h"
#include "rbd/watch.h"

/* Takeovers and images that are hardly written never pay for a grant. */
#define WRITES_BEFORE_GRANT 8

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
    bool failed, has_parent;
    uint64_t size_bytes;
    struct ceph_session *session;
};

/* Leave to write direct: we hold the lock, and these are the image's snapshots. */
struct write_grant {
    uint64_t stamp; /* it is valid while this equals `disturbances` in the signals */
    struct snap_context *snaps;
    struct object_bits prepared; /* written by librbd under this grant: copied up, and dirty in the object map */
};

/* Only the keeper changes the pointers. What they point to stays in memory until the reading reactor next polls. */
struct direct_published {
    _Atomic(const struct direct_view *) view;
    _Atomic(struct write_grant *) grant;
    atomic_bool grant_failed;
    struct object_bits absent; /* a hint that librbd will answer a read sooner; any value is safe */
};

/* Any thread raises them. They take effect on the reactors at once, and reach the keeper by a letter. */
struct direct_signals {
    _Atomic uint64_t header_changes, disturbances;
    atomic_uint events; /* a bit for each enum gate_event */
    atomic_uint writes_without_grant;
    atomic_bool posted;
    struct letter letter;
    bool heeded; /* the app thread's: the keeper has started */
};

/* lock.c's, which its jobs share with librados's thread. */
struct direct_lock {
    struct header_listener listener;
    rbd_image_t handle;        /* that last took it by hand; for the keeper's jobs */
    uint64_t next_takeover_ms; /* for those too */
    bool exclusive;
    atomic_bool by_hand; /* librbd no longer takes or gives up the lock by itself */
    atomic_bool acquiring;
};

struct direct_image {
    struct rbd_image *image;
    struct direct_layout layout;
    struct direct_published published;
    struct direct_signals signals;
    struct direct_lock lock;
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
