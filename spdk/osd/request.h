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

    struct osd_envelope envelope;
    struct osd_link *link;
    uint64_t sequence; /* of its message on that link */
    uint32_t osd;      /* that it was last queued for */
    /* The last copy that a socket took whole, which an OSD may therefore carry out. Its epoch is 0 if there is none. */
    struct {
        uint32_t osd, epoch;
    } exposed;
    uint8_t stalls;
    uint64_t queued_ms;
    TAILQ_ENTRY(osd_request) entry;
    LIST_ENTRY(osd_request) bucket_entry;
};

TAILQ_HEAD(osd_request_list, osd_request);
