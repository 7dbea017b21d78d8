/* The messages between a client and an OSD: MOSDOp out; MOSDOpReply and MOSDBackoff in. */
#pragma once

#include "direct/frame.h"

#define OSD_MAX_NAMESPACE_BYTES 255
#define OSD_MAX_PREFIX_BYTES 63
#define OSD_OBJECT_SUFFIX_BYTES 17 /* a dot and 16 hexadecimal digits */
#define OSD_MAX_KEY_BYTES (OSD_MAX_NAMESPACE_BYTES + 1 + OSD_MAX_PREFIX_BYTES + OSD_OBJECT_SUFFIX_BYTES)
#define OSD_MAX_SNAPSHOTS 4096
/* The room that osd_encode_request() needs. */
#define OSD_MAX_HEAD_BYTES (512 + OSD_MAX_KEY_BYTES + 8 * OSD_MAX_SNAPSHOTS)

enum osd_message_type {
    MESSAGE_OSD_OP = 42,
    MESSAGE_OSD_OP_REPLY = 43,
    MESSAGE_OSD_BACKOFF = 61
};

/* The numbered objects that hold one image's data. */
struct object_set {
    int64_t pool;
    uint32_t namespace_length, prefix_length;
    char namespace[OSD_MAX_NAMESPACE_BYTES + 1], prefix[OSD_MAX_PREFIX_BYTES + 1];
};

struct snap_context {
    uint64_t sequence;
    uint32_t count;
    uint64_t ids[];
};

/* A read or a write of one extent of one object. */
struct osd_op {
    const struct object_set *objects;
    uint64_t object;
    uint32_t offset;
    struct span data;
    const struct snap_context *snaps; /* NULL for a read */
    const uint32_t *data_crc;         /* of a write, if it is known already */
};

/* Who asks. With a request's `tid` this is its id, by which an OSD knows a repeat. */
struct osd_caller {
    uint64_t global_id, features;
    uint32_t incarnation;
};

/* All else that goes into one sending of an op. The same envelope always gives the same bytes. */
struct osd_envelope {
    uint64_t tid, sequence;
    uint32_t epoch, pg, hash, attempt;
    uint32_t mtime_sec, mtime_nsec, data_crc;
};

/* The frame is a head in the caller's room, a write's data, and `tail`. */
struct osd_frame {
    size_t head_bytes;
    uint8_t tail[FRAME_EPILOGUE_BYTES];
};

/* What Ceph hashes to place the object. Returns its length. */
size_t osd_placement_key(const struct osd_op *op, char key[OSD_MAX_KEY_BYTES]);

void osd_encode_request(struct osd_frame *frame, uint8_t *room, const struct osd_caller *caller,
                        const struct osd_op *op, const struct osd_envelope *envelope);

struct osd_header {
    uint64_t tid;
    uint16_t type;
};

struct osd_reply {
    int32_t result; /* of the request, or else of its first op that failed */
    uint32_t attempt;
    bool committed, redirected;
};

/* These return false if the bytes are malformed. */
bool osd_decode_header(struct reader first, struct osd_header *header);
bool osd_decode_reply(struct reader front, struct osd_reply *reply);
bool osd_decode_backoff(struct reader front, bool *lifted);

/* The answer of the RBD class to get_snapcontext. Returns NULL if it is malformed; otherwise free() it. */
struct snap_context *osd_decode_snap_context(struct reader answer);
