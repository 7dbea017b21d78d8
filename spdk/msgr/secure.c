/*
 * A frame is up to three blocks, each encrypted under a nonce of its own and followed by its tag: the preamble with the
 * start of the first segment; the rest of that segment; and the other segments with the epilogue.
 */
#include "msgr/secure.h"

#include "spdk/util.h"

#include <openssl/evp.h>

#define KEY_BYTES 16
#define NONCE_BYTES 12
#define NONCE_COUNTER_OFFSET 4
#define TAG_BYTES 16
#define ALIGNMENT 16
#define INLINE_BYTES 48 /* of the first segment, in the preamble's block */
#define EPILOGUE_BYTES 16

struct cipher {
    EVP_CIPHER_CTX *context;
    uint8_t nonce[NONCE_BYTES];
};

struct ciphers {
    struct cipher in, out;
};

static const uint8_t PADDING[INLINE_BYTES];

/* With a context that has its key, OpenSSL fails only when it is misused. Going on could send data in the clear. */
static void must(int outcome)
{
    if (outcome != 1)
        abort();
}

static void begin_block(struct cipher *cipher)
{
    struct reader counter = {cipher->nonce + NONCE_COUNTER_OFFSET, sizeof(uint64_t)};
    uint8_t *at = cipher->nonce + NONCE_COUNTER_OFFSET;

    must(EVP_CipherInit_ex(cipher->context, NULL, NULL, NULL, cipher->nonce, -1));
    put_u64(&at, get_u64(&counter) + 1);
}

static void transform(struct cipher *cipher, uint8_t *to, const void *from, size_t length)
{
    int written;

    if (length)
        must(EVP_CipherUpdate(cipher->context, to, &written, from, length));
}

static bool is_authentic(struct cipher *cipher, uint8_t *tag)
{
    int written;

    must(EVP_CIPHER_CTX_ctrl(cipher->context, EVP_CTRL_GCM_SET_TAG, TAG_BYTES, tag));
    return EVP_CipherFinal_ex(cipher->context, tag, &written) == 1;
}

static bool open_block(struct cipher *cipher, uint8_t *block, size_t length)
{
    begin_block(cipher);
    transform(cipher, block, block, length);
    return is_authentic(cipher, block + length);
}

static uint32_t padding_of(size_t length)
{
    return -length % ALIGNMENT;
}

/* What the preamble's block leaves of the first segment, padded. */
static uint32_t rest_of_first(uint32_t length)
{
    return length > INLINE_BYTES ? length - INLINE_BYTES + padding_of(length) : 0;
}

static uint32_t first_bytes(uint32_t length)
{
    return length > INLINE_BYTES ? rest_of_first(length) + TAG_BYTES : 0;
}

static bool open_preamble(struct frame_stream *stream)
{
    return open_block(&stream->ciphers->in, stream->decoder.head, FRAME_PREAMBLE_BYTES + INLINE_BYTES);
}

static bool open_first(struct frame_stream *stream)
{
    struct frame_decoder *decoder = &stream->decoder;
    uint32_t rest = rest_of_first(decoder->lengths[SEGMENT_FIRST]);

    if (rest && !open_block(&stream->ciphers->in, decoder->head + FRAME_PREAMBLE_BYTES + INLINE_BYTES, rest))
        return false;
    if (decoder->segment_count > 1)
        begin_block(&stream->ciphers->in);
    return true;
}

static void take(struct frame_stream *stream, enum frame_segment segment, uint8_t *to, const uint8_t *from,
                 size_t length)
{
    uint8_t dropped[1024];

    if (to)
        return transform(&stream->ciphers->in, to, from, length);
    for (size_t done = 0; done < length; done += sizeof(dropped))
        transform(&stream->ciphers->in, dropped, from + done, spdk_min(length - done, sizeof(dropped)));
}

static bool open_epilogue(struct frame_stream *stream)
{
    uint8_t *epilogue = stream->decoder.epilogue;

    transform(&stream->ciphers->in, epilogue, epilogue, EPILOGUE_BYTES);
    return is_authentic(&stream->ciphers->in, epilogue + EPILOGUE_BYTES) && frame_is_complete(epilogue[0]);
}

static void put_encrypted(struct cipher *cipher, uint8_t **at, const void *bytes, size_t length)
{
    transform(cipher, *at, bytes, length);
    *at += length;
}

/* Encrypts, in place, what lies between `plain` and `*at`, and ends the block with its tag. */
static void end_block(struct cipher *cipher, uint8_t *plain, uint8_t **at)
{
    int written;

    transform(cipher, plain, plain, *at - plain);
    must(EVP_CipherFinal_ex(cipher->context, *at, &written));
    must(EVP_CIPHER_CTX_ctrl(cipher->context, EVP_CTRL_GCM_GET_TAG, TAG_BYTES, *at));
    *at += TAG_BYTES;
}

static void seal_later_segments(struct cipher *cipher, const struct frame *frame, uint8_t **at)
{
    struct span data = frame->data;

    begin_block(cipher);
    put_encrypted(cipher, at, frame->front.iov_base, frame->front.iov_len);
    put_encrypted(cipher, at, PADDING, padding_of(frame->front.iov_len));
    while (data.length) {
        struct iovec piece = span_take(&data, SIZE_MAX);

        put_encrypted(cipher, at, piece.iov_base, piece.iov_len);
    }
    uint8_t *plain = *at;
    put_zeros(at, padding_of(frame->data.length));
    frame_put_late_status(at);
    put_zeros(at, EPILOGUE_BYTES - 1);
    end_block(cipher, plain, at);
}

static struct sealed_frame seal(struct frame_stream *stream, const struct frame *frame, uint8_t *room)
{
    struct cipher *cipher = &stream->ciphers->out;
    const uint8_t *first = frame->first.iov_base;
    size_t inline_bytes = spdk_min(frame->first.iov_len, INLINE_BYTES);
    uint8_t *at = room;

    begin_block(cipher);
    int segment_count = frame_put_preamble(&at, frame);
    put_bytes(&at, first, inline_bytes);
    put_zeros(&at, INLINE_BYTES - inline_bytes);
    end_block(cipher, room, &at);
    if (frame->first.iov_len > INLINE_BYTES) {
        uint8_t *plain = at;

        begin_block(cipher);
        put_bytes(&at, first + INLINE_BYTES, frame->first.iov_len - INLINE_BYTES);
        put_zeros(&at, padding_of(frame->first.iov_len));
        end_block(cipher, plain, &at);
    }
    if (segment_count > 1)
        seal_later_segments(cipher, frame, &at);
    return (struct sealed_frame){at - room};
}

static const struct frame_codec SECURE_CODEC = {
    .preamble_bytes = FRAME_PREAMBLE_BYTES + INLINE_BYTES + TAG_BYTES,
    .epilogue_bytes = EPILOGUE_BYTES + TAG_BYTES,
    .segment_alignment = ALIGNMENT,
    .first_bytes = first_bytes,
    .first_offset = FRAME_PREAMBLE_BYTES + INLINE_BYTES,
    .open_preamble = open_preamble,
    .open_first = open_first,
    .take = take,
    .open_epilogue = open_epilogue,
    .copies_data = true,
    .seal = seal,
};

static bool start_cipher(struct cipher *cipher, const uint8_t *key, const uint8_t *nonce, bool encrypts)
{
    memcpy(cipher->nonce, nonce, NONCE_BYTES);
    cipher->context = EVP_CIPHER_CTX_new();
    return cipher->context && EVP_CipherInit_ex(cipher->context, EVP_aes_128_gcm(), NULL, key, NULL, encrypts) == 1;
}

bool secure_start(struct frame_stream *stream, const uint8_t secret[CEPH_SECRET_BYTES])
{
    struct ciphers *ciphers = calloc(1, sizeof(*ciphers));

    stream->ciphers = ciphers;
    stream->codec = &SECURE_CODEC;
    return ciphers && start_cipher(&ciphers->in, secret, secret + KEY_BYTES, false) &&
           start_cipher(&ciphers->out, secret, secret + KEY_BYTES + NONCE_BYTES, true);
}

void secure_end(struct frame_stream *stream)
{
    if (stream->ciphers) {
        EVP_CIPHER_CTX_free(stream->ciphers->in.context);
        EVP_CIPHER_CTX_free(stream->ciphers->out.context);
    }
    free(stream->ciphers);
    stream->ciphers = NULL;
}
