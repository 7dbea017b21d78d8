#include "msgr/handshake.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "msgr/crc.h"
#include "msgr/secure.h"

#define BANNER "ceph v2\n"
#define BANNER_FEATURES_BYTES 16
#define BANNER_BYTES (sizeof(BANNER) - 1 + 2 + BANNER_FEATURES_BYTES)
#define FEATURE_REVISION_1 1
#define ENTITY_OSD 4
#define ENTITY_CLIENT 8
#define CONNECT_LOSSY 1
#define TRANSCRIPT_BYTES 8192
#define MAX_AUTHORIZER_BYTES 3584
#define PAYLOAD_BYTES (512 + MAX_AUTHORIZER_BYTES)

/* Each side signs all that it has received up to the end of authentication. */
struct transcript {
    uint32_t length;
    uint8_t bytes[TRANSCRIPT_BYTES];
};

struct handshake {
    const struct msgr_identity *identity;
    struct ceph_address osd;
    struct frame_stream *stream;
    struct ceph_authorizer *authorizer;
    uint32_t mode_count, modes[CEPH_MODE_COUNT]; /* on offer */
    enum {
        AWAIT_BANNER,
        AWAIT_HELLO,
        AWAIT_AUTH,
        AWAIT_SIGNATURE,
        AWAIT_IDENT
    } step;
    uint8_t expected_signature[CEPH_SIGNATURE_BYTES];
    uint32_t sent;
    struct transcript in, out;
    uint8_t payload[PAYLOAD_BYTES]; /* of the frame that we are writing */
};

static void put_address(uint8_t **at, const struct ceph_address *address)
{
    uint32_t length =
        address->socket.any.sa_family == AF_INET ? sizeof(address->socket.v4) : sizeof(address->socket.v6);

    put_u8(at, 1); /* not the legacy form */
    put_version(at, 1, 1, 3 * 4 + length);
    put_u32(at, address->type);
    put_u32(at, address->nonce);
    put_blob(at, &address->socket, length);
}

/* Sends the payload up to `end`. It fails if a peer has kept us talking for too long. */
static enum handshake_status send_frame(struct handshake *handshake, enum frame_tag tag, const uint8_t *end)
{
    struct frame frame = {tag, {handshake->payload, end - handshake->payload}};
    struct frame_stream *stream = handshake->stream;
    struct transcript *out = &handshake->out;

    if (frame_room(stream, &frame) > TRANSCRIPT_BYTES - out->length)
        return HANDSHAKE_FAILED;
    out->length += stream->codec->seal(stream, &frame, out->bytes + out->length).head_bytes;
    return HANDSHAKE_GOING;
}

static enum handshake_status on_banner(struct handshake *handshake)
{
    struct reader banner = {handshake->in.bytes, BANNER_BYTES};

    if (memcmp(get_bytes(&banner, strlen(BANNER)), BANNER, strlen(BANNER)) != 0)
        return HANDSHAKE_FAILED;
    if (get_u16(&banner) != BANNER_FEATURES_BYTES || !(get_u64(&banner) & FEATURE_REVISION_1) ||
        get_u64(&banner) & ~FEATURE_REVISION_1)
        return HANDSHAKE_REFUSED;
    uint8_t *at = handshake->payload;
    put_u8(&at, ENTITY_CLIENT);
    put_address(&at, &handshake->osd);
    handshake->step = AWAIT_HELLO;
    return send_frame(handshake, TAG_HELLO, at);
}

static enum handshake_status send_authorizer(struct handshake *handshake, enum frame_tag tag)
{
    uint32_t length;
    const void *payload = ceph_authorizer_payload(handshake->authorizer, &length);
    uint8_t *at = handshake->payload;

    if (length > MAX_AUTHORIZER_BYTES)
        return HANDSHAKE_FAILED;
    if (tag == TAG_AUTH_REQUEST) {
        put_u32(&at, ceph_authorizer_method(handshake->authorizer));
        put_u32(&at, handshake->mode_count);
        put_bytes(&at, handshake->modes, handshake->mode_count * sizeof(handshake->modes[0]));
    }
    put_blob(&at, payload, length);
    handshake->step = AWAIT_AUTH;
    return send_frame(handshake, tag, at);
}

static enum handshake_status on_challenge(struct handshake *handshake, struct reader *payload)
{
    uint32_t length;
    const uint8_t *challenge = get_blob(payload, &length);

    if (payload->failed || !ceph_authorizer_answer_challenge(handshake->authorizer, challenge, length))
        return HANDSHAKE_FAILED;
    return send_authorizer(handshake, TAG_AUTH_REQUEST_MORE);
}

static enum handshake_status on_bad_method(struct reader *payload)
{
    get_u32(payload); /* our method */
    /* Other results, such as for a ticket that has just expired, pass with time. */
    return (int32_t)get_u32(payload) == -EOPNOTSUPP ? HANDSHAKE_REFUSED : HANDSHAKE_FAILED;
}

static bool was_offered(const struct handshake *handshake, uint32_t mode)
{
    for (uint32_t i = 0; i < handshake->mode_count; i++) {
        if (handshake->modes[i] == mode)
            return true;
    }
    return false;
}

/* The mode applies from the next frame on, in both directions. */
static bool enter_mode(struct handshake *handshake, uint32_t mode, const uint8_t *reply, uint32_t length)
{
    uint8_t secret[CEPH_SECRET_BYTES];

    if (mode == CEPH_MODE_CRC)
        return ceph_authorizer_verify_reply(handshake->authorizer, reply, length, NULL);
    bool entered = ceph_authorizer_verify_reply(handshake->authorizer, reply, length, secret) &&
                   secure_start(handshake->stream, secret);
    explicit_bzero(secret, sizeof(secret));
    return entered;
}

static enum handshake_status on_authenticated(struct handshake *handshake, struct reader *payload)
{
    uint32_t length;

    get_u64(payload); /* our global id */
    uint32_t mode = get_u32(payload);
    const uint8_t *reply = get_blob(payload, &length);
    uint8_t *at = handshake->payload;
    if (payload->failed || !was_offered(handshake, mode) || !enter_mode(handshake, mode, reply, length))
        return HANDSHAKE_FAILED;
    ceph_authorizer_sign(handshake->authorizer, handshake->out.bytes, handshake->out.length,
                         handshake->expected_signature);
    ceph_authorizer_sign(handshake->authorizer, handshake->in.bytes, handshake->in.length, at);
    handshake->step = AWAIT_SIGNATURE;
    return send_frame(handshake, TAG_AUTH_SIGNATURE, at + CEPH_SIGNATURE_BYTES);
}

/*
 * An OSD checks the first address against the blocklist, and closes an older connection that has the same two. The
 * second one keeps it from closing librbd's or another reactor's, and lets it close this connection's predecessor.
 */
static void put_own_addresses(uint8_t **at, const struct msgr_identity *identity)
{
    struct ceph_address distinct = identity->address;

    distinct.nonce = identity->incarnation;
    put_u8(at, 2); /* the vector form */
    put_u32(at, 2);
    put_address(at, &identity->address);
    put_address(at, &distinct);
}

static enum handshake_status on_signature(struct handshake *handshake, struct reader *payload)
{
    static _Atomic uint64_t connections; /* an OSD prefers the connection with the higher number */
    const uint8_t *signature = get_bytes(payload, CEPH_SIGNATURE_BYTES);
    uint8_t *at = handshake->payload;

    if (!signature || memcmp(signature, handshake->expected_signature, CEPH_SIGNATURE_BYTES) != 0)
        return HANDSHAKE_FAILED;
    put_own_addresses(&at, handshake->identity);
    put_address(&at, &handshake->osd); /* an OSD hangs up if this is not itself, nonce included */
    put_u64(&at, handshake->identity->global_id);
    put_u64(&at, ++connections);
    put_u64(&at, handshake->identity->features);
    put_u64(&at, 0); /* required features */
    put_u64(&at, CONNECT_LOSSY);
    put_u64(&at, 0); /* no cookie, as there is no session to resume */
    handshake->step = AWAIT_IDENT;
    return send_frame(handshake, TAG_CLIENT_IDENT, at);
}

static enum handshake_status on_frame(struct handshake *handshake)
{
    struct reader payload = frame_first(handshake->stream);
    uint8_t tag = handshake->stream->decoder.tag;

    if (handshake->step == AWAIT_HELLO && tag == TAG_HELLO && get_u8(&payload) == ENTITY_OSD)
        return send_authorizer(handshake, TAG_AUTH_REQUEST);
    if (handshake->step == AWAIT_AUTH && tag == TAG_AUTH_REPLY_MORE)
        return on_challenge(handshake, &payload);
    if (handshake->step == AWAIT_AUTH && tag == TAG_AUTH_BAD_METHOD)
        return on_bad_method(&payload);
    if (handshake->step == AWAIT_AUTH && tag == TAG_AUTH_DONE)
        return on_authenticated(handshake, &payload);
    if (handshake->step == AWAIT_SIGNATURE && tag == TAG_AUTH_SIGNATURE)
        return on_signature(handshake, &payload);
    if (handshake->step == AWAIT_IDENT && tag == TAG_SERVER_IDENT)
        return HANDSHAKE_DONE;
    if (handshake->step == AWAIT_IDENT && tag == TAG_IDENT_MISSING_FEATURES)
        return HANDSHAKE_REFUSED;
    return HANDSHAKE_FAILED;
}

static bool record(struct transcript *transcript, const uint8_t *bytes, size_t length)
{
    if (length > TRANSCRIPT_BYTES - transcript->length)
        return false;
    memcpy(transcript->bytes + transcript->length, bytes, length);
    transcript->length += length;
    return true;
}

static enum handshake_status receive_some(struct handshake *handshake, struct reader *input)
{
    const uint8_t *start = input->next;

    if (handshake->step == AWAIT_BANNER) {
        record(&handshake->in, get_bytes(input, 1), 1);
        return handshake->in.length == BANNER_BYTES ? on_banner(handshake) : HANDSHAKE_GOING;
    }
    enum frame_event event = frame_decode(handshake->stream, input);
    if (!record(&handshake->in, start, input->next - start) || event == FRAME_CORRUPT || event == FRAME_BEGUN)
        return HANDSHAKE_FAILED;
    return event == FRAME_COMPLETE ? on_frame(handshake) : HANDSHAKE_GOING;
}

enum handshake_status handshake_receive(struct handshake *handshake, struct reader *input)
{
    enum handshake_status status = HANDSHAKE_GOING;

    while (status == HANDSHAKE_GOING && input->left)
        status = receive_some(handshake, input);
    return status;
}

struct handshake *handshake_start(const struct msgr_identity *identity, const struct ceph_address *osd,
                                  struct frame_stream *stream)
{
    struct handshake *handshake = calloc(1, sizeof(*handshake));

    if (!handshake || !(handshake->authorizer = ceph_authorizer_create(identity->session))) {
        free(handshake);
        return NULL;
    }
    handshake->identity = identity;
    handshake->osd = *osd;
    handshake->stream = stream;
    handshake->mode_count = ceph_authorizer_modes(handshake->authorizer, handshake->modes);
    stream->codec = &CRC_CODEC;
    uint8_t *at = handshake->out.bytes;
    put_bytes(&at, BANNER, strlen(BANNER));
    put_u16(&at, BANNER_FEATURES_BYTES);
    put_u64(&at, FEATURE_REVISION_1); /* supported */
    put_u64(&at, 0);                  /* required */
    handshake->out.length = BANNER_BYTES;
    return handshake;
}

void handshake_free(struct handshake *handshake)
{
    if (handshake)
        ceph_authorizer_destroy(handshake->authorizer);
    free(handshake);
}

struct iovec handshake_output(struct handshake *handshake)
{
    return (struct iovec){handshake->out.bytes + handshake->sent, handshake->out.length - handshake->sent};
}

void handshake_sent(struct handshake *handshake, size_t length)
{
    handshake->sent += length;
}
