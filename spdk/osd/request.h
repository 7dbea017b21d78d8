/* A call on its way to an OSD. */
#pragma once

#include "spdk/queue.h"

#include "osd/message.h"

struct osd_request {
    /* Set by whoever submits it. */
    struct osd_call call;
    void (*done)(struct osd_request *request);

    /* The outcome. Unless both are 0, no copy of the call can still take effect. */
    int result;             /* the OSD's answer: 0 or -errno */
    enum reason unanswered; /* why there is none */
    bool has_read_crc;      /* the OSD filled the whole buffer, and vouched for it with `read_crc` */
    uint32_t read_crc;

    struct osd_envelope envelope;
    struct osd_link *link;
    uint64_t sequence; /* of its message on that link */
    uint32_t osd;      /* that it was last queued for */
    /* The last copy that a socket took whole, which an OSD may therefore carry out. Its epoch is 0 if there is none. */
    struct {
        uint32_t osd, epoch;
    } exposed;
    /* Set if the kernel could still read its data when it left a link, with the sequence number that it had there. */
    struct loans *loans;
    uint64_t lent_sequence;
    uint8_t stalls;
    uint64_t queued_ms;
    TAILQ_ENTRY(osd_request) entry;
    LIST_ENTRY(osd_request) bucket_entry;
};

TAILQ_HEAD(osd_request_list, osd_request);
