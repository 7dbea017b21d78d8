#include "direct/osd_message.h"

#include <stdlib.h>

#define HEADER_BYTES 41
#define OP_BYTES 38
#define PG_BYTES 17
#define EVERSION_BYTES 12
#define REQUEST_VERSION 8 /* read by every release since Luminous */
#define REQUEST_OLDEST_READER 3
#define CLIENT_PRIORITY 63
#define ENTITY_CLIENT 8
#define HEAD_OF_OBJECT ((uint64_t)-2)
#define BACKOFF_UNBLOCK 3

enum {
    OP_READ = 0x1201,
    OP_STAT = 0x1202,
    OP_WRITE = 0x2201
};

enum {
    FLAG_ON_DISK = 0x4,
    FLAG_READ = 0x10,
    FLAG_WRITE = 0x20,
    FLAG_ORDER_SNAP = 0x40,
    FLAG_KNOWN_REDIRECT = 0x400000,
};

static void put_object_name(uint8_t **at, const struct osd_op *op)
{
    put_bytes(at, op->objects->prefix, op->objects->prefix_length);
    put_u8(at, '.');
    for (int shift = 60; shift >= 0; shift -= 4)
        put_u8(at, "0123456789abcdef"[op->object >> shift & 0xf]);
}

size_t osd_placement_key(const struct osd_op *op, char key[OSD_MAX_KEY_BYTES])
{
    uint8_t *at = (uint8_t *)key;

    if (op->objects->namespace_length) {
        put_bytes(&at, op->objects->namespace, op->objects->namespace_length);
        put_u8(&at, '\037');
    }
    put_object_name(&at, op);
    return at - (uint8_t *)key;
}

static void put_header(uint8_t **at, const struct osd_envelope *envelope)
{
    put_u64(at, envelope->sequence);
    put_u64(at, envelope->tid);
    put_u16(at, MESSAGE_OSD_OP);
    put_u16(at, CLIENT_PRIORITY);
    put_u16(at, REQUEST_VERSION);
    put_zeros(at, 4 + 2 + 8 + 1); /* data padding and offset, acknowledged sequence, flags */
    put_u16(at, REQUEST_OLDEST_READER);
    put_u16(at, 0);
}

static void put_routing(uint8_t **at, const struct osd_caller *caller, const struct osd_op *op,
                        const struct osd_envelope *envelope)
{
    put_version(at, 1, 1, PG_BYTES + 1);
    put_u8(at, 1);
    put_u64(at, op->objects->pool);
    put_u32(at, envelope->pg);
    put_u32(at, -1); /* no preferred OSD */
    put_u8(at, -1);  /* no shard */
    put_u32(at, envelope->hash);
    put_u32(at, envelope->epoch);
    put_u32(at, FLAG_ON_DISK | FLAG_KNOWN_REDIRECT | FLAG_READ | (op->snaps ? FLAG_WRITE | FLAG_ORDER_SNAP : 0));

    put_version(at, 2, 2, 1 + 8 + 8 + 4);
    put_u8(at, ENTITY_CLIENT);
    put_u64(at, caller->global_id);
    put_u64(at, envelope->tid);
    put_u32(at, caller->incarnation);
    put_zeros(at, 3 * 8); /* no trace */
    put_u32(at, caller->incarnation);
    put_u32(at, envelope->mtime_sec);
    put_u32(at, envelope->mtime_nsec);
}

static void put_object(uint8_t **at, const struct osd_op *op)
{
    put_version(at, 6, 3, 8 + 4 + 4 + 4 + op->objects->namespace_length + 8);
    put_u64(at, op->objects->pool);
    put_u32(at, -1); /* no preferred OSD */
    put_u32(at, 0);  /* no locator key */
    put_blob(at, op->objects->namespace, op->objects->namespace_length);
    put_u64(at, -1); /* no fixed hash */
    put_u32(at, op->objects->prefix_length + OSD_OBJECT_SUFFIX_BYTES);
    put_object_name(at, op);
}

static void put_op(uint8_t **at, uint16_t code, uint64_t offset, uint64_t length, uint32_t payload)
{
    put_u16(at, code);
    put_u32(at, 0); /* flags */
    put_u64(at, offset);
    put_u64(at, length);
    put_zeros(at, 8 + 4); /* truncation */
    put_u32(at, payload);
}

static void put_ops(uint8_t **at, const struct osd_op *op)
{
    if (op->snaps) {
        put_u16(at, 2);
        put_op(at, OP_STAT, 0, 0, 0); /* fails the request if the object is gone: only librbd may create one */
        put_op(at, OP_WRITE, op->offset, op->data.length, op->data.length);
        put_u64(at, HEAD_OF_OBJECT);
        put_u64(at, op->snaps->sequence);
        put_u32(at, op->snaps->count);
        put_bytes(at, op->snaps->ids, op->snaps->count * sizeof(op->snaps->ids[0]));
    } else {
        put_u16(at, 1);
        put_op(at, OP_READ, op->offset, op->data.length, 0);
        put_u64(at, HEAD_OF_OBJECT);
        put_zeros(at, 8 + 4); /* no snapshot context */
    }
}

void osd_encode_request(struct osd_frame *frame, uint8_t *room, const struct osd_caller *caller,
                        const struct osd_op *op, const struct osd_envelope *envelope)
{
    uint8_t *header = room + FRAME_PREAMBLE_BYTES, *front = header + HEADER_BYTES + FRAME_CRC_BYTES;
    uint8_t *at = front, *tail = frame->tail;

    put_header(&header, envelope);
    put_routing(&at, caller, op, envelope);
    put_object(&at, op);
    put_ops(&at, op);
    put_u32(&at, envelope->attempt);
    put_u64(&at, caller->features);

    uint32_t front_length = at - front;
    frame_seal(room, TAG_MESSAGE, (uint32_t[]){HEADER_BYTES, front_length, 0, op->snaps ? op->data.length : 0});
    frame_put_epilogue(&tail, frame_crc(FRAME_CRC_SEED, front, front_length), envelope->data_crc);
    frame->head_bytes = at - room;
}

bool osd_decode_header(struct reader first, struct osd_header *header)
{
    if (first.left < HEADER_BYTES)
        return false;
    get_u64(&first); /* sequence */
    header->tid = get_u64(&first);
    header->type = get_u16(&first);
    return true;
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
