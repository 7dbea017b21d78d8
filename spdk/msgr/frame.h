/*
 * msgr2.1 frames, as Ceph's doc/dev/msgr2.rst gives them under "Frame format". A frame is a preamble and a first
 * segment and, in a message, up to three more segments (front, middle, data) and an epilogue. A codec guards them: with
 * CRCs (crc.c) or with AES-GCM (secure.c).
 */
#pragma once

#include "msgr/wire.h"
#include "util/span.h"

#define FRAME_PREAMBLE_BYTES 32
#define FRAME_CRC_BYTES 4
#define FRAME_CRC_SEED UINT32_MAX
/* More than any codec adds to a frame's segments. */
#define FRAME_OVERHEAD_BYTES 256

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

/* A frame to be sent. We never send a middle segment. */
struct frame {
    enum frame_tag tag;
    struct iovec first, front;
    struct span data;
    const uint32_t *data_crc; /* from FRAME_CRC_SEED, if it is known already */
};

/* On the wire: `head_bytes` of the room, then `data`, then the room's next `tail_bytes`. */
struct sealed_frame {
    size_t head_bytes, tail_bytes;
    struct span data;
};

/* Takes a stream in pieces of any size, in constant memory. */
struct frame_decoder {
    uint8_t tag, segment_count;
    uint32_t lengths[SEGMENT_COUNT];
    struct span sinks[SEGMENT_COUNT]; /* where the later segments go; what does not fit is dropped */

    enum {
        PART_PREAMBLE,
        PART_FIRST,
        PART_FRONT,
        PART_MIDDLE,
        PART_DATA,
        PART_EPILOGUE
    } part;
    uint64_t received; /* of this part */
    struct iovec kept_front;
    uint8_t head[FRAME_MAX_FIRST_BYTES + FRAME_OVERHEAD_BYTES]; /* the preamble, then the first segment */
    uint8_t front[FRAME_KEPT_FRONT_BYTES];
    uint8_t epilogue[32];
};

/* Both directions of one connection. Starts zeroed but for its codec, and must not move. */
struct frame_stream {
    const struct frame_codec *codec;
    uint32_t crcs[SEGMENT_COUNT]; /* crc.c's, of the frame that is arriving */
    struct ciphers *ciphers;      /* secure.c's */
    struct frame_decoder decoder;
};

struct frame_codec {
    /* Sizes on the wire. The `open` calls below find these parts in the decoder, and return whether they are intact. */
    uint32_t preamble_bytes, epilogue_bytes, segment_alignment;
    uint32_t (*first_bytes)(uint32_t length);
    uint32_t first_offset; /* where in `head` the part after the preamble goes */

    bool (*open_preamble)(struct frame_stream *stream);
    bool (*open_first)(struct frame_stream *stream);
    /* Takes a piece of a later segment. `to` may be `from`, or NULL to drop it. */
    void (*take)(struct frame_stream *stream, enum frame_segment segment, uint8_t *to, const uint8_t *from,
                 size_t length);
    bool (*open_epilogue)(struct frame_stream *stream);

    bool copies_data; /* into the room, when it seals */
    struct sealed_frame (*seal)(struct frame_stream *stream, const struct frame *frame, uint8_t *room);
};

uint32_t frame_crc(uint32_t crc, const void *bytes, size_t length);

/* For the codecs. The first returns the number of segments. */
int frame_put_preamble(uint8_t **at, const struct frame *frame);
void frame_put_late_status(uint8_t **at);
bool frame_is_complete(uint8_t late_status);

/* The room that sealing needs. Frames must be sent in the order of their sealing, and each is sealed once. */
size_t frame_room(const struct frame_stream *stream, const struct frame *frame);

enum frame_event {
    FRAME_INCOMPLETE,
    FRAME_BEGUN,    /* the first segment of a longer frame is checked: now is the time to set `sinks` */
    FRAME_COMPLETE, /* and checked. Until then, nothing in the sinks can be trusted */
    FRAME_CORRUPT,  /* the stream is of no further use */
};

/* Consumes input up to the next event. */
enum frame_event frame_decode(struct frame_stream *stream, struct reader *input);

/* The part of the data sink that the stream's next bytes belong in, so that they can be received there with no copy. */
struct span frame_data_window(const struct frame_stream *stream);
void frame_data_received(struct frame_stream *stream, size_t length);

struct reader frame_first(const struct frame_stream *stream);
struct reader frame_front(const struct frame_stream *stream); /* unless its sink was replaced */
