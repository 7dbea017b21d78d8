/* The client's side of the msgr2.1 handshake with an OSD: banner, hello, authentication, signatures, identities. */
#pragma once

#include "direct/ceph/session.h"
#include "direct/osd_message.h"

/* Who we are to the OSDs. */
struct osd_identity {
    struct ceph_session *session;
    struct ceph_address address; /* librbd's, so that whatever blocklists librbd blocklists us */
    struct osd_caller caller;
};

enum handshake_status {
    HANDSHAKE_GOING,
    HANDSHAKE_DONE,
    HANDSHAKE_FAILED,
    HANDSHAKE_REFUSED, /* the OSD does not speak msgr2.1 in CRC mode to us, and trying again will not help */
};

struct handshake;

/* NULL without memory or a ticket. The identity must outlive the handshake. */
struct handshake *handshake_start(const struct osd_identity *identity, const struct ceph_address *osd);
void handshake_free(struct handshake *handshake);

/* Consumes input, and none beyond the handshake's end. */
enum handshake_status handshake_receive(struct handshake *handshake, struct reader *input);

/* The bytes that are waiting to be sent, and how many of them have now been. */
struct iovec handshake_output(struct handshake *handshake);
void handshake_sent(struct handshake *handshake, size_t length);
