/* The codec of "msgr2.1-secure" mode, on OpenSSL's AES-128-GCM. */
#pragma once

#include "ceph/session.h"
#include "msgr/frame.h"

/* Between two frames. The secret is a key, the nonce to receive with and the nonce to send with. */
bool secure_start(struct frame_stream *stream, const uint8_t secret[CEPH_SECRET_BYTES]);

/* Wipes and frees the keys, if the stream has any. */
void secure_end(struct frame_stream *stream);
