/*
 * msgr2.1 frames in CRC mode: a preamble, a first segment with its CRC and, in a message, up to three more segments
 * (front, middle, data) and an epilogue with their CRCs.
 */
#pragma once

#include "direct/wire.h"

#define FRAME_PREAMBLE_BYTES 32
#define FRAME_CRC_BYTES 4
#define FRAME_EPILOGUE_BYTES 13
#define FRAME_CRC_SEED UINT32_MAX

/* Bounds on what the decoder keeps. A longer first segment is refused; of a longer front, the start is kept. */
#define FRAME_MAX_FIRST_BYTES 512
#define FRAME_KEPT_FRONT_BYTES 512

enum frame_tag {
    TAG_HELLO = 1,
    TAG_AUTH_REQUEST = 2,
    TAG_AUTH_BAD_METHOD = 3,
    TAG_AUTH_REPLY_MORE = 4,
    TAG_AUTH_REQUEST_MORE = 5,
    TAG_AUTH_DONE = 6,
    TAG_AUTH_SIGNATURE = 7,
    TAG_CLIENT_IDENT = 8,
    TAG_SERVER_IDENT = 9,
    TAG_IDENT_MISSING_FEATURES = 10,
    TAG_MESSAGE = 17,
};

enum frame_segment {
    SEGMENT_FIRST,
    SEGMENT_FRONT,
    SEGMENT_MIDDLE,
    SEGMENT_DATA,
    SEGMENT_COUNT
};

uint32_t frame_crc(uint32_t crc, const void *bytes, size_t length);
uint32_t frame_crc_span(uint32_t crc, struct span span);

/*
 * The first segment is already in place, FRAME_PREAMBLE_BYTES into `frame`. Writes the preamble before it and its
 * CRC after it, and returns the length of the three.
 */
size_t frame_seal(uint8_t *frame, enum frame_tag tag, const uint32_t lengths[SEGMENT_COUNT]);
void frame_put_epilogue(uint8_t **at, uint32_t front_crc, uint32_t data_crc);

enum frame_event {
    FRAME_INCOMPLETE,
    FRAME_BEGUN,    /* the first segment of a longer frame is checked: now is the time to set `sink` */
    FRAME_COMPLETE, /* and every CRC is right */
    FRAME_CORRUPT,  /* the stream is of no further use */
};

/* Takes a stream in pieces of any size, in constant memory. Starts zeroed. */
struct frame_decoder {
    uint8_t tag;
    uint32_t lengths[SEGMENT_COUNT];
    struct span sink; /* where the data segment goes; what does not fit is dropped */

    enum {
        PART_PREAMBLE,
        PART_FIRST,
        PART_FRONT,
        PART_MIDDLE,
        PART_DATA,
        PART_EPILOGUE
    } part;
    uint8_t segment_count;
    uint32_t received; /* of this part */
    uint32_t crcs[SEGMENT_COUNT];
    uint8_t fixed[FRAME_PREAMBLE_BYTES]; /* the preamble or the epilogue */
    uint8_t first[FRAME_MAX_FIRST_BYTES + FRAME_CRC_BYTES];
    uint8_t front[FRAME_KEPT_FRONT_BYTES];
};

/* Consumes input up to the next event. */
enum frame_event frame_decode(struct frame_decoder *decoder, struct reader *input);

/* The part of the sink that the stream's next bytes belong in, so that they can be received there with no copy. */
struct span frame_data_window(const struct frame_decoder *decoder);
void frame_data_received(struct frame_decoder *decoder, size_t length);

struct reader frame_first(const struct frame_decoder *decoder);
struct reader frame_front(const struct frame_decoder *decoder);
