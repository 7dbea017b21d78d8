/* Why a request left the direct path, why it failed, and why a connection to an OSD ended. Each is counted. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

enum reason_kind {
    KIND_FALLBACK, /* the request went to librbd */
    KIND_FAILURE,  /* the host got an error, or a write had to be resent or to wait for room */
    KIND_WAIT,     /* the command had to wait for others of its kind */
    KIND_OSD_EVENT /* a connection was lost or not made */
};

/* The constant, the name that operators see, the kind, and the meaning. */
#define FOR_EACH_REASON(X)                                                                                             \
    X(OPERATION, operation, FALLBACK, "it is not a plain read or write")                                               \
    X(IMAGE_EXCLUDED, image_excluded, FALLBACK, "the image's features or settings rule the direct path out")           \
    X(HEADER_CHANGED, header_changed, FALLBACK, "the image's header has changed and is being read again")              \
    X(MANY_OBJECTS, many_objects, FALLBACK, "it spans more than two objects")                                          \
    X(NO_GRANT, no_grant, FALLBACK, "direct writes have yet to begin, or to resume after a snapshot or a lock change") \
    X(GRANT_FAILED, grant_failed, FALLBACK, "the image's lock or its snapshots could not be had for direct writes")    \
    X(FIRST_WRITE, first_write, FALLBACK, "it is the first write to its object")                                       \
    X(ABSENT_OBJECT, absent_object, FALLBACK, "its object does not exist")                                             \
    X(TIMESTAMPS, timestamps, FALLBACK, "librbd keeps the image's access and modification times")                      \
    X(POOL_EXCLUDED, pool_excluded, FALLBACK, "the pool rules the direct path out")                                    \
    X(PG_UNAVAILABLE, pg_unavailable, FALLBACK, "its pool is full or paused, or its placement group has no primary")   \
    X(NOT_CONNECTED, not_connected, FALLBACK, "there is no connection to its OSD yet")                                 \
    X(CONNECTION_LOST, connection_lost, FALLBACK, "the connection to its OSD ended")                                   \
    X(NEW_SNAPSHOT, new_snapshot, FALLBACK, "the OSD knows of a newer snapshot")                                       \
    X(OSD_ERROR, osd_error, FALLBACK, "the OSD refused or redirected it")                                              \
    X(NO_RESOURCES, no_resources, FALLBACK, "memory or descriptors ran short")                                         \
    X(RESENT, resent, FAILURE, "a write's connection ended before its answer, so it was sent again")                   \
    X(WITHDRAWN, withdrawn, FAILURE, "this gateway does not serve the image")                                          \
    X(STALE_WRITE, stale_write, FAILURE, "a write came on a connection that its host may have given up")               \
    X(IMAGE_GONE, image_gone, FAILURE, "the image or one of its pools is gone")                                        \
    X(WRITE_PROTECTED, write_protected, FAILURE, "the namespace is read-only, or another client keeps its lock")       \
    X(OUT_OF_RANGE, out_of_range, FAILURE, "the blocks lie past the end of the image")                                 \
    X(COPY_SOURCE, copy_source, FAILURE, "a Copy's source was reserved or not ready, or its host had gone")            \
    X(NO_SPACE, no_space, FAILURE, "the pool is full, so a change waited for room")                                    \
    X(GAVE_WAY, gave_way, FAILURE, "a change that waited for room went back to its host, to let another command by")   \
    X(NO_MEMORY, no_memory, FAILURE, "memory ran short")                                                               \
    X(IO_ERROR, io_error, FAILURE, "Ceph reported an error")                                                           \
    X(BUFFER_SHARE, buffer_share, WAIT, "its namespace, host, OSD or pool had its share of the buffers")               \
    X(LIBRBD_SHARE, librbd_share, WAIT, "its namespace, OSD or pool had its share of librbd's memory")                 \
    X(NO_DESCRIPTOR, no_descriptor, OSD_EVENT, "the direct path has used up its share of descriptors")                 \
    X(NO_TICKET, no_ticket, OSD_EVENT, "there is no cephx ticket")                                                     \
    X(SOCKET_ERROR, socket_error, OSD_EVENT, "the socket failed, or the OSD closed it")                                \
    X(HANDSHAKE_FAILED, handshake_failed, OSD_EVENT, "the handshake failed")                                           \
    X(HANDSHAKE_REFUSED, handshake_refused, OSD_EVENT, "the OSD accepts none of our protocols and modes")              \
    X(CORRUPT_FRAME, corrupt_frame, OSD_EVENT, "a frame failed its check")                                             \
    X(BAD_MESSAGE, bad_message, OSD_EVENT, "a message was malformed or unexpected")                                    \
    X(NO_BUFFER, no_buffer, OSD_EVENT, "there was no memory for a message")                                            \
    X(BACKOFF, backoff, OSD_EVENT, "the OSD dropped requests during a backoff")                                        \
    X(MAP_CHANGED, map_changed, OSD_EVENT, "the OSD map moved the OSD or its requests")                                \
    X(STALLED, stalled, OSD_EVENT, "the OSD did not answer in time")                                                   \
    X(LIBRADOS_STALLED, librados_stalled, OSD_EVENT, "the OSD did not answer librados in time")                        \
    X(IDLE, idle, OSD_EVENT, "it was not in use")

#define REASON_CONSTANT(constant, name, kind, meaning) REASON_##constant,

enum reason {
    REASON_NONE,
    FOR_EACH_REASON(REASON_CONSTANT) REASON_COUNT
};

/* Any thread may add to it. Starts zeroed. */
struct reason_counts {
    _Atomic uint64_t of[REASON_COUNT];
};

/*
 * Logs a reason the first time that it is counted: a failure for each subject, and the others, which are routine, once
 * for the process.
 */
void reason_count(struct reason_counts *counts, enum reason reason, const char *subject);

struct spdk_json_write_ctx;

/* Writes an object with those counts of one kind that are not zero. */
void reason_write_counts(struct spdk_json_write_ctx *w, const struct reason_counts *counts, enum reason_kind kind);
