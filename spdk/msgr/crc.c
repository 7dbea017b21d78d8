/* The first segment is followed by its CRC, and the epilogue holds those of the others. */
#include "msgr/crc.h"

#define EPILOGUE_BYTES (1 + 3 * FRAME_CRC_BYTES)

static uint32_t first_bytes(uint32_t length)
{
    return length ? length + FRAME_CRC_BYTES : 0;
}

static bool open_preamble(struct frame_stream *stream)
{
    for (int i = 0; i < SEGMENT_COUNT; i++)
        stream->crcs[i] = FRAME_CRC_SEED;
    return true; /* it has a CRC in every mode, which the decoder checks */
}

static bool open_first(struct frame_stream *stream)
{
    struct reader first = frame_first(stream), trailer = {first.next + first.left, FRAME_CRC_BYTES};

    return first.left == 0 || get_u32(&trailer) == frame_crc(FRAME_CRC_SEED, first.next, first.left);
}

static void take(struct frame_stream *stream, enum frame_segment segment, uint8_t *to, const uint8_t *from,
                 size_t length)
{
    stream->crcs[segment] = frame_crc(stream->crcs[segment], from, length);
    if (to && to != from)
        memcpy(to, from, length);
}

static bool open_epilogue(struct frame_stream *stream)
{
    struct reader epilogue = {stream->decoder.epilogue, EPILOGUE_BYTES};

    if (!frame_is_complete(get_u8(&epilogue)))
        return false;
    for (int i = SEGMENT_FRONT; i < stream->decoder.segment_count; i++) {
        if (get_u32(&epilogue) != stream->crcs[i])
            return false;
    }
    return true;
}

static uint32_t data_crc(const struct frame *frame)
{
    struct span data = frame->data;
    uint32_t crc = FRAME_CRC_SEED;

    if (frame->data_crc)
        return *frame->data_crc;
    while (data.length) {
        struct iovec piece = span_take(&data, SIZE_MAX);

        crc = frame_crc(crc, piece.iov_base, piece.iov_len);
    }
    return crc;
}

static struct sealed_frame seal(struct frame_stream *stream, const struct frame *frame, uint8_t *room)
{
    uint8_t *at = room;
    int segment_count = frame_put_preamble(&at, frame);

    put_bytes(&at, frame->first.iov_base, frame->first.iov_len);
    if (frame->first.iov_len)
        put_u32(&at, frame_crc(FRAME_CRC_SEED, frame->first.iov_base, frame->first.iov_len));
    put_bytes(&at, frame->front.iov_base, frame->front.iov_len);
    size_t head_bytes = at - room;
    if (segment_count == 1)
        return (struct sealed_frame){head_bytes};
    frame_put_late_status(&at);
    put_u32(&at, frame_crc(FRAME_CRC_SEED, frame->front.iov_base, frame->front.iov_len));
    put_u32(&at, FRAME_CRC_SEED); /* of the empty middle */
    put_u32(&at, data_crc(frame));
    return (struct sealed_frame){head_bytes, EPILOGUE_BYTES, frame->data};
}

const struct frame_codec CRC_CODEC = {
    .preamble_bytes = FRAME_PREAMBLE_BYTES,
    .epilogue_bytes = EPILOGUE_BYTES,
    .segment_alignment = 1,
    .first_bytes = first_bytes,
    .first_offset = FRAME_PREAMBLE_BYTES,
    .open_preamble = open_preamble,
    .open_first = open_first,
    .take = take,
    .open_epilogue = open_epilogue,
    .seal = seal,
};
