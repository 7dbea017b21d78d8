/* The messages between a client and an OSD. Ceph's src/messages/ has their formats: MOSDOp, MOSDOpReply, MOSDBackoff.
 */
#pragma once

#include "msgr/connection.h"

#define OSD_MAX_NAMESPACE_BYTES 255
#define OSD_MAX_PREFIX_BYTES 63
#define OSD_OBJECT_SUFFIX_BYTES 17 /* a dot and 16 hexadecimal digits */
#define OSD_MAX_KEY_BYTES (OSD_MAX_NAMESPACE_BYTES + 1 + OSD_MAX_PREFIX_BYTES + OSD_OBJECT_SUFFIX_BYTES)
#define OSD_MAX_SNAPSHOTS 4096
#define OSD_MAX_OPS 2
/* The room that osd_encode_call() needs. */
#define OSD_MAX_FRONT_BYTES (512 + OSD_MAX_KEY_BYTES + 8 * OSD_MAX_SNAPSHOTS)

#define EOLDSNAPC ERESTART /* an OSD's answer to a snapshot context that is older than the object's */

enum osd_message_type {
    MESSAGE_OSD_MAP = 41,
    MESSAGE_OSD_OP = 42,
    MESSAGE_OSD_OP_REPLY = 43,
    MESSAGE_OSD_BACKOFF = 61
};

/* From Ceph's src/include/rados.h, but for the last. */
enum osd_opcode {
    OSD_OP_READ = 0x1201,
    OSD_OP_STAT = 0x1202,
    OSD_OP_WRITE = 0x2201,
    OSD_OP_CLEAR_OMAP = 0x2217,     /* a write that changes nothing, since RBD's data objects have no OMAP */
    OSD_OP_ASSERT_EXISTS = 0x10000, /* before a write: fails with ENOENT, where the write would create the object */
};

/* The numbered objects that hold one image's data. */
struct object_set {
    int64_t pool;
    uint32_t namespace_length, prefix_length;
    char namespace[OSD_MAX_NAMESPACE_BYTES + 1], prefix[OSD_MAX_PREFIX_BYTES + 1];
    uint64_t snapshot; /* at which they are read, or 0 */
};

struct snap_context {
    uint64_t sequence;
    uint32_t count;
    uint64_t ids[];
};

struct osd_op {
    enum osd_opcode code;
    uint32_t offset, length;
};

/* A vector of ops on one object, which the OSD carries out as one. The first that fails undoes them all. */
struct osd_call {
    const struct object_set *objects;
    uint64_t object;
    enum {
        OSD_READS,
        OSD_WRITES
    } access;
    unsigned op_count;
    struct osd_op ops[OSD_MAX_OPS];
    struct span data;                 /* what its OSD_OP_WRITE sends, or where its OSD_OP_READ puts the answer */
    const uint32_t *data_crc;         /* of what it sends, if that is known already */
    const struct snap_context *snaps; /* for a call that writes */
};

/* All else that goes into one sending of a call. With the identity, `tid` is its id, by which an OSD knows a repeat. */
struct osd_envelope {
    uint64_t tid;
    uint32_t epoch, pg, hash;
    int32_t shard : 8;
    uint32_t attempt : 23;
    uint32_t full_try : 1; /* a full OSD answers it, where it would drop any other write */
    uint32_t mtime_sec, mtime_nsec;
};

/* What Ceph hashes to place the object. Returns its length. */
size_t osd_placement_key(const struct osd_call *call, char key[OSD_MAX_KEY_BYTES]);

struct msgr_message osd_encode_call(uint8_t *room, const struct msgr_identity *identity, const struct osd_call *call,
                                    const struct osd_envelope *envelope);

struct osd_reply {
    int32_t result; /* of the call, or else of its first op that failed */
    uint32_t attempt;
    bool committed, redirected;
};

/* These return false if the bytes are malformed. */
bool osd_decode_reply(struct reader front, struct osd_reply *reply);
bool osd_decode_backoff(struct reader front, bool *lifted);

/* The answer of the RBD class to get_snapcontext. Returns NULL if it is malformed; otherwise free() it. */
struct snap_context *osd_decode_snap_context(struct reader answer);
