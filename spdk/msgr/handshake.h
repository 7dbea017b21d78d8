/*
 * The client's side of the msgr2.1 handshake with an OSD. Its phases are those of Ceph's doc/dev/msgr2.rst: banner,
 * hello, authentication, signatures and "message flow handshake".
 */
#pragma once

#include "ceph/session.h"
#include "msgr/frame.h"

/* Who we are to the OSDs. */
struct msgr_identity {
    struct ceph_session *session;
    struct ceph_address address; /* librbd's, so that whatever blocklists librbd blocklists us */
    uint64_t global_id, features;
    uint32_t incarnation; /* tells apart the identities of one session */
};

enum handshake_status {
    HANDSHAKE_GOING,
    HANDSHAKE_DONE,
    HANDSHAKE_FAILED,
    HANDSHAKE_REFUSED, /* the OSD accepts none of our protocols and modes, and trying again will not help */
};

struct handshake;

/* NULL without memory or a ticket. The identity and the stream must outlive it. It sets the stream's codec. */
struct handshake *handshake_start(const struct msgr_identity *identity, const struct ceph_address *osd,
                                  struct frame_stream *stream);
void handshake_free(struct handshake *handshake);

/* Consumes input, and none beyond the handshake's end. */
enum handshake_status handshake_receive(struct handshake *handshake, struct reader *input);

/* The bytes that are waiting to be sent, and how many of them have now been. */
struct iovec handshake_output(struct handshake *handshake);
void handshake_sent(struct handshake *handshake, size_t length);
