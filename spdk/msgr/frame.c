#include "msgr/frame.h"

#include "spdk/crc32.h"
#include "spdk/util.h"

#define LATE_STATUS_MASK 0x0f
#define LATE_STATUS_COMPLETE 0x0e
#define WORD_ALIGNMENT 8
#define PAGE_ALIGNMENT 4096

uint32_t frame_crc(uint32_t crc, const void *bytes, size_t length)
{
    return spdk_crc32c_update(bytes, length, crc);
}

int frame_put_preamble(uint8_t **at, const struct frame *frame)
{
    const uint32_t lengths[SEGMENT_COUNT] = {frame->first.iov_len, frame->front.iov_len, 0, frame->data.length};
    uint8_t *start = *at;
    int count = SEGMENT_COUNT;

    while (count > 1 && lengths[count - 1] == 0)
        count--;
    put_u8(at, frame->tag);
    put_u8(at, count);
    for (int i = 0; i < SEGMENT_COUNT; i++) {
        uint16_t alignment = i == SEGMENT_DATA ? PAGE_ALIGNMENT : WORD_ALIGNMENT;

        put_u32(at, lengths[i]);
        put_u16(at, i < count ? alignment : 0);
    }
    put_u16(at, 0); /* flags */
    put_u32(at, frame_crc(0, start, FRAME_PREAMBLE_BYTES - FRAME_CRC_BYTES));
    return count;
}

void frame_put_late_status(uint8_t **at)
{
    put_u8(at, LATE_STATUS_COMPLETE);
}

bool frame_is_complete(uint8_t late_status)
{
    return (late_status & LATE_STATUS_MASK) == LATE_STATUS_COMPLETE;
}

size_t frame_room(const struct frame_stream *stream, const struct frame *frame)
{
    size_t data_bytes = stream->codec->copies_data ? frame->data.length : 0;

    return FRAME_OVERHEAD_BYTES + frame->first.iov_len + frame->front.iov_len + data_bytes;
}

static enum frame_segment current_segment(const struct frame_decoder *decoder)
{
    return decoder->part - PART_FIRST;
}

static uint64_t part_bytes(const struct frame_stream *stream)
{
    const struct frame_decoder *decoder = &stream->decoder;
    const struct frame_codec *codec = stream->codec;

    switch (decoder->part) {
    case PART_PREAMBLE:
        return codec->preamble_bytes;
    case PART_FIRST:
        return codec->first_bytes(decoder->lengths[SEGMENT_FIRST]);
    case PART_EPILOGUE:
        return codec->epilogue_bytes;
    default:
        return SPDK_ALIGN_CEIL((uint64_t)decoder->lengths[current_segment(decoder)],
                               (uint64_t)codec->segment_alignment);
    }
}

/* How many of the current segment's next bytes its sink takes. Padding goes to none. */
static size_t sink_room(const struct frame_decoder *decoder)
{
    enum frame_segment segment = current_segment(decoder);

    if (decoder->received >= decoder->lengths[segment])
        return 0;
    return spdk_min(decoder->sinks[segment].length, decoder->lengths[segment] - decoder->received);
}

static void absorb_segment(struct frame_stream *stream, const uint8_t *bytes, size_t length)
{
    enum frame_segment segment = current_segment(&stream->decoder);
    size_t room = sink_room(&stream->decoder), kept = spdk_min(length, room);

    for (size_t done = 0; done < kept;) {
        struct iovec piece = span_take(&stream->decoder.sinks[segment], kept - done);

        stream->codec->take(stream, segment, piece.iov_base, bytes + done, piece.iov_len);
        done += piece.iov_len;
    }
    if (kept < length)
        stream->codec->take(stream, segment, NULL, bytes + kept, length - kept);
}

static void absorb(struct frame_stream *stream, const uint8_t *bytes, size_t length)
{
    struct frame_decoder *decoder = &stream->decoder;

    if (decoder->part == PART_PREAMBLE)
        memcpy(decoder->head + decoder->received, bytes, length);
    else if (decoder->part == PART_FIRST)
        memcpy(decoder->head + stream->codec->first_offset + decoder->received, bytes, length);
    else if (decoder->part == PART_EPILOGUE)
        memcpy(decoder->epilogue + decoder->received, bytes, length);
    else
        absorb_segment(stream, bytes, length);
    decoder->received += length;
}

static bool parse_preamble(struct frame_decoder *decoder)
{
    struct reader preamble = {decoder->head, FRAME_PREAMBLE_BYTES};

    decoder->tag = get_u8(&preamble);
    decoder->segment_count = get_u8(&preamble);
    for (int i = 0; i < SEGMENT_COUNT; i++) {
        uint32_t length = get_u32(&preamble);

        get_u16(&preamble); /* alignment */
        decoder->lengths[i] = i < decoder->segment_count ? length : 0;
        decoder->sinks[i] = (struct span){0};
    }
    decoder->kept_front = (struct iovec){decoder->front, sizeof(decoder->front)};
    decoder->sinks[SEGMENT_FRONT] = (struct span){&decoder->kept_front, 0, sizeof(decoder->front)};
    /* The only flag is compression, which we never offer. */
    return get_u16(&preamble) == 0 &&
           get_u32(&preamble) == frame_crc(0, decoder->head, FRAME_PREAMBLE_BYTES - FRAME_CRC_BYTES) &&
           decoder->segment_count >= 1 && decoder->segment_count <= SEGMENT_COUNT &&
           decoder->lengths[SEGMENT_FIRST] <= FRAME_MAX_FIRST_BYTES;
}

static enum frame_event end_part(struct frame_stream *stream)
{
    struct frame_decoder *decoder = &stream->decoder;

    decoder->received = 0;
    switch (decoder->part++) {
    case PART_PREAMBLE:
        return stream->codec->open_preamble(stream) && parse_preamble(decoder) ? FRAME_INCOMPLETE : FRAME_CORRUPT;
    case PART_FIRST:
        if (!stream->codec->open_first(stream))
            return FRAME_CORRUPT;
        if (decoder->segment_count > 1)
            return FRAME_BEGUN;
        decoder->part = PART_PREAMBLE;
        return FRAME_COMPLETE;
    case PART_EPILOGUE:
        decoder->part = PART_PREAMBLE;
        return stream->codec->open_epilogue(stream) ? FRAME_COMPLETE : FRAME_CORRUPT;
    default:
        return FRAME_INCOMPLETE;
    }
}

enum frame_event frame_decode(struct frame_stream *stream, struct reader *input)
{
    enum frame_event event = FRAME_INCOMPLETE;

    while (event == FRAME_INCOMPLETE) {
        uint64_t missing = part_bytes(stream) - stream->decoder.received;
        size_t length = spdk_min(missing, input->left);

        if (length)
            absorb(stream, get_bytes(input, length), length);
        if (length < missing)
            break;
        event = end_part(stream);
    }
    return event;
}

struct span frame_data_window(const struct frame_stream *stream)
{
    struct span window = stream->decoder.sinks[SEGMENT_DATA];

    window.length = stream->decoder.part == PART_DATA ? sink_room(&stream->decoder) : 0;
    return window;
}

void frame_data_received(struct frame_stream *stream, size_t length)
{
    stream->decoder.received += length;
    while (length) {
        struct iovec piece = span_take(&stream->decoder.sinks[SEGMENT_DATA], length);

        stream->codec->take(stream, SEGMENT_DATA, piece.iov_base, piece.iov_base, piece.iov_len);
        length -= piece.iov_len;
    }
}

struct reader frame_first(const struct frame_stream *stream)
{
    return (struct reader){stream->decoder.head + FRAME_PREAMBLE_BYTES, stream->decoder.lengths[SEGMENT_FIRST]};
}

struct reader frame_front(const struct frame_stream *stream)
{
    const struct frame_decoder *decoder = &stream->decoder;

    return (struct reader){decoder->front, spdk_min(decoder->lengths[SEGMENT_FRONT], FRAME_KEPT_FRONT_BYTES)};
}
