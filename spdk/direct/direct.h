/*
 * The direct path, as the bdev module sees it: plain reads and writes go from the reactor to the OSD.
 *
 * librbd remains the authority on the image. Reads go direct while what we know of the header is current. Writes need
 * a grant, which any event that could concern them voids at once, from any thread. See docs/direct-path.md.
 */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/queue.h"

#include <rados/librados.h>
#include <stdatomic.h>

#include "direct/osd_queue.h"
#include "util/job.h"

struct rbd_image;
struct rbd_io;

/* One bit for each object. */
struct object_bits {
    uint64_t count;
    _Atomic uint64_t *words;
};

/* Leave to write direct: we hold the lock, and these are the image's snapshots. */
struct write_grant {
    uint64_t stamp; /* valid while it equals the gate's `disturbances` */
    struct snap_context *snaps;
    struct object_bits prepared; /* written by librbd under this grant: copied up, and dirty in the object map */
};

/* What a look at the header found. */
struct inspection {
    uint64_t header_changes; /* as it began */
    struct ceph_session *session;
    const char *obstacle, *write_obstacle; /* why librbd gets all I/O, or all writes */
    bool failed, has_parent;
    uint64_t size_bytes;
};

/* A wait for the direct writes to a range of objects. */
struct write_drain {
    uint64_t first_object, last_object;
    void (*done)(struct write_drain *drain);

    /* On the lane that it has reached. */
    struct spdk_io_channel_iter *iterator;
    uint64_t last_write_number;
    uint32_t pending;
    LIST_ENTRY(write_drain) link;
};

/* Part of an image. Its plain fields belong to the app thread, and to its one job while that runs. */
struct direct_gate {
    /* Fixed once open. */
    atomic_bool enabled;
    uint8_t order;
    struct object_set objects;
    struct ceph_address address;

    /* Read by reactors. */
    _Atomic(struct ceph_session *) session;
    _Atomic uint64_t header_changes, readable_at; /* reads go direct while these two are equal */
    _Atomic uint64_t size_bytes, disturbances, whole_object_discards;
    _Atomic(struct write_grant *) grant;
    atomic_bool has_parent, wants_grant;
    struct object_bits absent; /* a hint that librbd will answer a read sooner; any value is safe */

    /* Set by any thread, which then pokes the app thread. */
    atomic_bool poked, lock_requested, watch_broken, quiesced, quiesce_unanswered;
    atomic_bool lock_is_ours_to_take; /* librbd no longer takes or gives up the lock by itself */
    atomic_bool acquiring;
    atomic_uint writes_without_grant;
    _Atomic uint64_t granted_snapshot;
    uint64_t snapshot_round; /* of snapshot_check.c */
    struct letter poke;

    /* Header updates and librbd's writes, which we acknowledge once the void grant's writes have drained. */
    pthread_mutex_t acks_lock;
    atomic_bool may_be_writing;
    _Atomic uint64_t granted_stamp;
    SLIST_HEAD(, owed_ack) owed_acks;
    STAILQ_HEAD(, rbd_io) owed_completions;

    enum {
        GATE_IDLE,
        GATE_INSPECTING,
        GATE_LOCKING,
        GATE_DRAINING
    } activity;
    struct job job;
    struct inspection inspection, next_inspection;
    struct write_grant *spare_grant; /* being made, or being drained */
    struct write_drain drain;
    uint64_t quiesce_watch, header_watch;
    STAILQ_HEAD(, rbd_io) awaiting_lock;
    struct job *after_withdrawal;
};

/* Parts of a reactor, of a lane and of a request. They start zeroed, except the last. */
struct direct_reactor {
    struct osd_queue *queue;
    struct spdk_interrupt *interrupt;
    struct spdk_poller *poller;
};

struct direct_lane {
    struct osd_sender *sender;
    LIST_HEAD(, rbd_io) writes;
    uint64_t last_write_number;
    LIST_HEAD(, write_drain) drains;
    uint64_t next_librbd_ticks[2]; /* for a read and for a write */
};

struct direct_io {
    union {
        struct direct_piece {
            struct osd_request request;
            struct rbd_io *io;
        } pieces[2];
        struct write_drain drain; /* before a discard */
    };
    uint64_t write_number;
    LIST_ENTRY(rbd_io) write_link;
    uint8_t pending, lock_attempts;
    bool redo, had_parent;
    uint64_t grant_stamp, whole_object_discards; /* when it went to librbd */
    STAILQ_ENTRY(rbd_io) link;
    void (*resume)(struct rbd_io *io, int result);
};

/* In the image's opening and closing jobs. Whatever goes wrong only leaves the image on librbd. */
void direct_open(struct rbd_image *image);
void direct_close(struct rbd_image *image);

/* In librbd's update callback. */
void direct_header_changed(struct rbd_image *image);

/* App thread. */
void direct_settle(struct rbd_image *image); /* when the bdev has been registered, and when it begins to close */
void direct_serve(struct rbd_image *image);
/* Once all I/O has drained. Starts the job when the direct path has stopped working with the lock. */
void direct_withdraw(struct rbd_image *image, struct job *then);
/* Returns why some or all plain I/O takes librbd, or "". */
const char *direct_describe(struct rbd_image *image, bool *direct);

/* Blocks until requests carry the newest OSD map. */
int direct_await_latest_map(rados_t rados);

/* On a reactor. If this takes the request, it ends in rbd_io_finish() or in rbd_io_send_to_librbd(). */
bool direct_submit(struct rbd_io *io);
void direct_lane_destroy(struct direct_lane *lane);
void direct_reactor_destroy(struct direct_reactor *reactor);

/* On a reactor, around every request that librbd carries out. The first calls `resume` when librbd may have it. */
void direct_before_librbd(struct rbd_io *io, void (*resume)(struct rbd_io *io, int result));
void direct_after_librbd(struct rbd_io *io, int result);

/* On librbd's thread: posts the request's completion to its reactor, after a look for new snapshots if one is due. */
void direct_post_completion(struct rbd_io *io);

/* On a reactor, after EROFS from librbd. If that was for want of the lock, takes it and calls `resume` here. */
bool direct_retry_with_lock(struct rbd_io *io, void (*resume)(struct rbd_io *io, int result));
