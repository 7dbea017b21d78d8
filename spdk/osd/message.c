#include "osd/message.h"

#include <stdlib.h>

#define OP_BYTES 38
#define PG_BYTES 17
#define EVERSION_BYTES 12
#define REQUEST_VERSION 8 /* read by every release since Luminous */
#define REQUEST_OLDEST_READER 3
#define ENTITY_CLIENT 8
#define HEAD_OF_OBJECT ((uint64_t)-2)
#define BACKOFF_UNBLOCK 3

enum {
    FLAG_ON_DISK = 0x4,
    FLAG_READ = 0x10,
    FLAG_WRITE = 0x20,
    FLAG_ORDER_SNAP = 0x40,
    FLAG_KNOWN_REDIRECT = 0x400000,
    FLAG_FULL_TRY = 0x800000,
};

static void put_object_name(uint8_t **at, const struct osd_call *call)
{
    put_bytes(at, call->objects->prefix, call->objects->prefix_length);
    put_u8(at, '.');
    for (int shift = 60; shift >= 0; shift -= 4)
        put_u8(at, "0123456789abcdef"[call->object >> shift & 0xf]);
}

size_t osd_placement_key(const struct osd_call *call, char key[OSD_MAX_KEY_BYTES])
{
    uint8_t *at = (uint8_t *)key;

    if (call->objects->namespace_length) {
        put_bytes(&at, call->objects->namespace, call->objects->namespace_length);
        put_u8(&at, '\037');
    }
    put_object_name(&at, call);
    return at - (uint8_t *)key;
}

static void put_routing(uint8_t **at, const struct msgr_identity *identity, const struct osd_call *call,
                        const struct osd_envelope *envelope)
{
    put_version(at, 1, 1, PG_BYTES + 1);
    put_u8(at, 1);
    put_u64(at, call->objects->pool);
    put_u32(at, envelope->pg);
    put_u32(at, -1); /* no preferred OSD */
    put_u8(at, envelope->shard);
    put_u32(at, envelope->hash);
    put_u32(at, envelope->epoch);
    put_u32(at, FLAG_ON_DISK | FLAG_KNOWN_REDIRECT | (envelope->full_try ? FLAG_FULL_TRY : 0) |
                    (call->access == OSD_WRITES ? FLAG_WRITE | FLAG_ORDER_SNAP : FLAG_READ));

    put_version(at, 2, 2, 1 + 8 + 8 + 4);
    put_u8(at, ENTITY_CLIENT);
    put_u64(at, identity->global_id);
    put_u64(at, envelope->tid);
    put_u32(at, identity->incarnation);
    put_zeros(at, 3 * 8); /* no trace */
    put_u32(at, identity->incarnation);
    put_u32(at, envelope->mtime_sec);
    put_u32(at, envelope->mtime_nsec);
}

static void put_object(uint8_t **at, const struct osd_call *call)
{
    put_version(at, 6, 3, 8 + 4 + 4 + 4 + call->objects->namespace_length + 8);
    put_u64(at, call->objects->pool);
    put_u32(at, -1); /* no preferred OSD */
    put_u32(at, 0);  /* no locator key */
    put_blob(at, call->objects->namespace, call->objects->namespace_length);
    put_u64(at, -1); /* no fixed hash */
    put_u32(at, call->objects->prefix_length + OSD_OBJECT_SUFFIX_BYTES);
    put_object_name(at, call);
}

/*
 * Both ops fail if the object is missing. Ceph's statistics count a stat as a read, so it is used only in erasure-coded
 * pools, which refuse all changes of an OMAP. It costs no I/O there either, and librbd guards writes to clones with it.
 */
static enum osd_opcode existence_check(const struct osd_envelope *envelope)
{
    return envelope->shard == CEPH_NO_SHARD ? OSD_OP_CLEAR_OMAP : OSD_OP_STAT;
}

/* Ceph's ceph_osd_op, as an extent. */
static void put_op(uint8_t **at, const struct osd_op *op, const struct osd_envelope *envelope)
{
    put_u16(at, op->code == OSD_OP_ASSERT_EXISTS ? existence_check(envelope) : op->code);
    put_u32(at, 0); /* flags */
    put_u64(at, op->offset);
    put_u64(at, op->length);
    put_zeros(at, 8 + 4);                                   /* truncation */
    put_u32(at, op->code == OSD_OP_WRITE ? op->length : 0); /* its share of the message's data */
}

static void put_snapshots(uint8_t **at, const struct osd_call *call)
{
    static const struct snap_context NONE;
    const struct snap_context *snaps = call->access == OSD_WRITES ? call->snaps : &NONE;

    put_u64(at, call->objects->snapshot ?: HEAD_OF_OBJECT);
    put_u64(at, snaps->sequence);
    put_u32(at, snaps->count);
    put_bytes(at, snaps->ids, snaps->count * sizeof(snaps->ids[0]));
}

struct msgr_message osd_encode_call(uint8_t *room, const struct msgr_identity *identity, const struct osd_call *call,
                                    const struct osd_envelope *envelope)
{
    struct msgr_message message = {{envelope->tid, MESSAGE_OSD_OP, REQUEST_VERSION, REQUEST_OLDEST_READER}};
    uint8_t *at = room;

    put_routing(&at, identity, call, envelope);
    put_object(&at, call);
    put_u16(&at, call->op_count);
    for (unsigned i = 0; i < call->op_count; i++)
        put_op(&at, &call->ops[i], envelope);
    put_snapshots(&at, call);
    put_u32(&at, envelope->attempt);
    put_u64(&at, identity->features);
    message.front = (struct iovec){room, at - room};
    if (call->access == OSD_WRITES) {
        message.data = call->data;
        message.data_crc = call->data_crc;
    }
    return message;
}

bool osd_decode_reply(struct reader front, struct osd_reply *reply)
{
    uint32_t name_length;

    get_blob(&front, &name_length);
    get_bytes(&front, PG_BYTES);
    reply->committed = get_u64(&front) & FLAG_ON_DISK;
    reply->result = get_u32(&front);
    get_bytes(&front, EVERSION_BYTES + 4); /* and the epoch */
    uint32_t op_count = get_u32(&front);
    get_bytes(&front, (size_t)op_count * OP_BYTES);
    reply->attempt = get_u32(&front);
    for (uint32_t i = 0; i < op_count && !front.failed; i++) {
        int32_t result = get_u32(&front);

        if (result < 0 && reply->result >= 0)
            reply->result = result;
    }
    get_bytes(&front, EVERSION_BYTES + 8); /* and the user version */
    reply->redirected = get_u8(&front);
    return !front.failed;
}

bool osd_decode_backoff(struct reader front, bool *lifted)
{
    uint32_t pg_length;

    get_u16(&front); /* the PG's encoding version */
    get_blob(&front, &pg_length);
    get_u32(&front); /* epoch */
    *lifted = get_u8(&front) == BACKOFF_UNBLOCK;
    return !front.failed;
}

struct snap_context *osd_decode_snap_context(struct reader answer)
{
    uint64_t sequence = get_u64(&answer);
    uint32_t count = get_u32(&answer);
    size_t size = (size_t)count * sizeof(uint64_t);
    const uint8_t *ids = get_bytes(&answer, size);

    if (answer.failed || count > OSD_MAX_SNAPSHOTS)
        return NULL;
    struct snap_context *context = malloc(sizeof(*context) + size);
    if (context) {
        *context = (struct snap_context){sequence, count};
        memcpy(context->ids, ids, size);
    }
    return context;
}
