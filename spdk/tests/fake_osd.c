#include "tests/fake_osd.h"

#include "spdk/stdinc.h"

#include "msgr/crc.h"
#include "msgr/secure.h"
#include "tests/fake_session.h"

void fake_osd_reset(struct fake_osd *osd)
{
    secure_end(&osd->stream);
    osd->stream = (struct frame_stream){&CRC_CODEC};
    osd->length = 0;
}

void fake_osd_enter_secure_mode(struct fake_osd *osd)
{
    uint8_t crossed[CEPH_SECRET_BYTES], *at = crossed;

    put_bytes(&at, FAKE_SECRET, 16);
    put_bytes(&at, FAKE_SECRET + 28, 12);
    put_bytes(&at, FAKE_SECRET + 16, 12);
    secure_end(&osd->stream);
    if (!secure_start(&osd->stream, crossed))
        abort();
}

void fake_osd_put_banner(struct fake_osd *osd)
{
    uint8_t *at = osd->output + osd->length;

    put_bytes(&at, "ceph v2\n", 8);
    put_u16(&at, 16);
    put_u64(&at, 3);
    put_u64(&at, 0);
    osd->length = at - osd->output;
}

void fake_osd_put_frame(struct fake_osd *osd, const struct frame *frame)
{
    uint8_t *room = malloc(frame_room(&osd->stream, frame)), *at = osd->output + osd->length;
    struct sealed_frame sealed = osd->stream.codec->seal(&osd->stream, frame, room);

    put_bytes(&at, room, sealed.head_bytes);
    while (sealed.data.length) {
        struct iovec piece = span_take(&sealed.data, SIZE_MAX);

        put_bytes(&at, piece.iov_base, piece.iov_len);
    }
    put_bytes(&at, room + sealed.head_bytes, sealed.tail_bytes);
    osd->length = at - osd->output;
    free(room);
}

/* The words are followed by enough zeros for a signature or a short blob. */
static void put_control(struct fake_osd *osd, enum frame_tag tag, uint32_t a, uint32_t b, uint32_t c, uint32_t d)
{
    uint32_t payload[16] = {a, b, c, d};

    fake_osd_put_frame(osd, &(struct frame){tag, {payload, sizeof(payload)}});
}

void fake_osd_put_greeting(struct fake_osd *osd, uint32_t mode)
{
    fake_osd_put_banner(osd);
    if (mode == NEEDS_MESSENGER_FEATURE)
        osd->output[osd->length - 1] = 0x80;
    put_control(osd, TAG_HELLO, 4, 0, 0, 0);
    if (mode == 0)
        return put_control(osd, TAG_AUTH_BAD_METHOD, 2, -EOPNOTSUPP, 0, 0);
    put_control(osd, TAG_AUTH_REPLY_MORE, 32, 0, 0, 0);
    put_control(osd, TAG_AUTH_DONE, 1, 0, mode == NEEDS_CEPH_FEATURE ? CEPH_MODE_CRC : mode, 32);
    if (mode == CEPH_MODE_SECURE)
        fake_osd_enter_secure_mode(osd);
    put_control(osd, TAG_AUTH_SIGNATURE, 0, 0, 0, 0);
    put_control(osd, mode == NEEDS_CEPH_FEATURE ? TAG_IDENT_MISSING_FEATURES : TAG_SERVER_IDENT, 0, 0, 0, 0);
}

void fake_osd_put_message(struct fake_osd *osd, uint16_t type, uint64_t tid, struct iovec front, struct iovec data)
{
    uint8_t header[41] = {0}, *at = header + 8;

    put_u64(&at, tid);
    put_u16(&at, type);
    fake_osd_put_frame(osd, &(struct frame){TAG_MESSAGE, {header, sizeof(header)}, front, {&data, 0, data.iov_len}});
}

void fake_osd_put_reply(struct fake_osd *osd, uint64_t tid, const struct osd_reply *reply, struct iovec data)
{
    uint8_t front[256], *at = front;

    put_blob(&at, "rbd_data.1.0", 12);
    put_zeros(&at, 17); /* the PG */
    put_u64(&at, reply->committed ? 4 : 0);
    put_u32(&at, reply->result);
    put_zeros(&at, 12 + 4); /* a version and an epoch */
    put_u32(&at, 1);
    put_zeros(&at, 38); /* the op */
    put_u32(&at, reply->attempt);
    put_zeros(&at, 4 + 12 + 8); /* its result, and two versions */
    put_u8(&at, reply->redirected);
    fake_osd_put_message(osd, MESSAGE_OSD_OP_REPLY, tid, (struct iovec){front, at - front}, data);
}
