#include "direct/frame.h"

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

uint32_t frame_crc_span(uint32_t crc, struct span span)
{
    while (span.length) {
        struct iovec piece = span_take(&span, SIZE_MAX);

        crc = frame_crc(crc, piece.iov_base, piece.iov_len);
    }
    return crc;
}

size_t frame_seal(uint8_t *frame, enum frame_tag tag, const uint32_t lengths[SEGMENT_COUNT])
{
    int count = SEGMENT_COUNT;
    uint8_t *at = frame;

    while (count > 1 && lengths[count - 1] == 0)
        count--;
    put_u8(&at, tag);
    put_u8(&at, count);
    for (int i = 0; i < SEGMENT_COUNT; i++) {
        put_u32(&at, lengths[i]);
        put_u16(&at, i >= count ? 0 : i == SEGMENT_DATA ? PAGE_ALIGNMENT : WORD_ALIGNMENT);
    }
    put_u16(&at, 0); /* flags */
    put_u32(&at, frame_crc(0, frame, at - frame));
    uint32_t crc = frame_crc(FRAME_CRC_SEED, at, lengths[SEGMENT_FIRST]);
    at += lengths[SEGMENT_FIRST];
    put_u32(&at, crc);
    return at - frame;
}

void frame_put_epilogue(uint8_t **at, uint32_t front_crc, uint32_t data_crc)
{
    put_u8(at, LATE_STATUS_COMPLETE);
    put_u32(at, front_crc);
    put_u32(at, FRAME_CRC_SEED); /* of the empty middle */
    put_u32(at, data_crc);
}

static uint32_t part_length(const struct frame_decoder *decoder)
{
    switch (decoder->part) {
    case PART_PREAMBLE:
        return FRAME_PREAMBLE_BYTES;
    case PART_FIRST:
        return decoder->lengths[SEGMENT_FIRST] ? decoder->lengths[SEGMENT_FIRST] + FRAME_CRC_BYTES : 0;
    case PART_EPILOGUE:
        return FRAME_EPILOGUE_BYTES;
    default:
        return decoder->lengths[decoder->part - PART_FIRST];
    }
}

static void fill_sink(struct span *sink, const uint8_t *bytes, size_t length)
{
    while (length && sink->length) {
        struct iovec piece = span_take(sink, length);

        memcpy(piece.iov_base, bytes, piece.iov_len);
        bytes += piece.iov_len;
        length -= piece.iov_len;
    }
}

static void absorb(struct frame_decoder *decoder, const uint8_t *bytes, uint32_t length)
{
    uint32_t at = decoder->received;

    decoder->received += length;
    if (decoder->part == PART_PREAMBLE || decoder->part == PART_EPILOGUE) {
        memcpy(decoder->fixed + at, bytes, length);
    } else if (decoder->part == PART_FIRST) {
        memcpy(decoder->first + at, bytes, length);
    } else {
        uint32_t *crc = &decoder->crcs[decoder->part - PART_FIRST];

        *crc = frame_crc(*crc, bytes, length);
        if (decoder->part == PART_FRONT && at < FRAME_KEPT_FRONT_BYTES)
            memcpy(decoder->front + at, bytes, spdk_min(length, FRAME_KEPT_FRONT_BYTES - at));
        else if (decoder->part == PART_DATA)
            fill_sink(&decoder->sink, bytes, length);
    }
}

static bool parse_preamble(struct frame_decoder *decoder)
{
    struct reader preamble = {decoder->fixed, FRAME_PREAMBLE_BYTES};

    decoder->sink = (struct span){0};
    decoder->tag = get_u8(&preamble);
    decoder->segment_count = get_u8(&preamble);
    for (int i = 0; i < SEGMENT_COUNT; i++) {
        uint32_t length = get_u32(&preamble);

        get_u16(&preamble); /* alignment */
        decoder->lengths[i] = i < decoder->segment_count ? length : 0;
        decoder->crcs[i] = FRAME_CRC_SEED;
    }
    /* The only flag is compression, which we never offer. */
    return get_u16(&preamble) == 0 &&
           get_u32(&preamble) == frame_crc(0, decoder->fixed, FRAME_PREAMBLE_BYTES - FRAME_CRC_BYTES) &&
           decoder->segment_count >= 1 && decoder->segment_count <= SEGMENT_COUNT &&
           decoder->lengths[SEGMENT_FIRST] <= FRAME_MAX_FIRST_BYTES;
}

static bool first_is_intact(const struct frame_decoder *decoder)
{
    uint32_t length = decoder->lengths[SEGMENT_FIRST];
    struct reader trailer = {decoder->first + length, FRAME_CRC_BYTES};

    return length == 0 || get_u32(&trailer) == frame_crc(FRAME_CRC_SEED, decoder->first, length);
}

static bool rest_is_intact(const struct frame_decoder *decoder)
{
    struct reader epilogue = {decoder->fixed, FRAME_EPILOGUE_BYTES};

    if ((get_u8(&epilogue) & LATE_STATUS_MASK) != LATE_STATUS_COMPLETE)
        return false;
    for (int i = SEGMENT_FRONT; i < decoder->segment_count; i++) {
        if (get_u32(&epilogue) != decoder->crcs[i])
            return false;
    }
    return true;
}

static enum frame_event end_part(struct frame_decoder *decoder)
{
    decoder->received = 0;
    switch (decoder->part++) {
    case PART_PREAMBLE:
        return parse_preamble(decoder) ? FRAME_INCOMPLETE : FRAME_CORRUPT;
    case PART_FIRST:
        if (!first_is_intact(decoder))
            return FRAME_CORRUPT;
        if (decoder->segment_count > 1)
            return FRAME_BEGUN;
        decoder->part = PART_PREAMBLE;
        return FRAME_COMPLETE;
    case PART_EPILOGUE:
        decoder->part = PART_PREAMBLE;
        return rest_is_intact(decoder) ? FRAME_COMPLETE : FRAME_CORRUPT;
    default:
        return FRAME_INCOMPLETE;
    }
}

enum frame_event frame_decode(struct frame_decoder *decoder, struct reader *input)
{
    enum frame_event event = FRAME_INCOMPLETE;

    while (event == FRAME_INCOMPLETE) {
        uint32_t missing = part_length(decoder) - decoder->received;
        uint32_t length = spdk_min(missing, input->left);

        if (length)
            absorb(decoder, get_bytes(input, length), length);
        if (length < missing)
            break;
        event = end_part(decoder);
    }
    return event;
}

struct span frame_data_window(const struct frame_decoder *decoder)
{
    struct span window = decoder->sink;

    window.length = decoder->part == PART_DATA ? spdk_min(window.length, part_length(decoder) - decoder->received) : 0;
    return window;
}

void frame_data_received(struct frame_decoder *decoder, size_t length)
{
    decoder->received += length;
    while (length) {
        struct iovec piece = span_take(&decoder->sink, length);

        decoder->crcs[SEGMENT_DATA] = frame_crc(decoder->crcs[SEGMENT_DATA], piece.iov_base, piece.iov_len);
        length -= piece.iov_len;
    }
}

struct reader frame_first(const struct frame_decoder *decoder)
{
    return (struct reader){decoder->first, decoder->lengths[SEGMENT_FIRST]};
}

struct reader frame_front(const struct frame_decoder *decoder)
{
    return (struct reader){decoder->front, spdk_min(decoder->lengths[SEGMENT_FRONT], FRAME_KEPT_FRONT_BYTES)};
}
