/*
 * Decides when an image may be written direct, and who works with its lock. It is a pure state machine: keeper.c feeds
 * it events and carries its actions out. It does one slow thing at a time, the most urgent first.
 */
#pragma once

#include <stdbool.h>

enum gate_event {
    /* From the layer above. */
    GATE_STARTED,
    GATE_STOPPED,
    GATE_SERVED,
    GATE_WITHDRAWN,
    GATE_RELEASE_WANTED, /* the layer above wants to release the lock */
    GATE_LOCK_NEEDED,    /* librbd has refused a request for want of it */

    /* From any thread, as signals. Those that arrive together are taken in this order. */
    GATE_HEADER_CHANGED,
    GATE_UNQUIESCED,
    GATE_QUIESCED,
    GATE_LOCK_REQUESTED, /* by another client, or we may have missed such a request */
    GATE_GRANT_WANTED,
    GATE_GRANT_VOIDED,

    /* The ends of the slow actions. */
    GATE_FOUND_WRITABLE,
    GATE_FOUND_UNWRITABLE,
    GATE_INSPECTION_FAILED,
    GATE_YIELDED,
    GATE_ACQUIRED, /* or failed to */
    GATE_GRANT_MADE,
    GATE_GRANT_FAILED,
    GATE_DRAINED,
    GATE_EVENT_COUNT
};

/* A set of these is carried out from the lowest bit up. */
enum gate_action {
    GATE_PUBLISH_GRANT = 1 << 0,
    GATE_DISCARD_GRANT = 1 << 1,
    GATE_LIFT_BARRIER = 1 << 2, /* no direct write is in flight any more */
    GATE_ANSWER_QUIESCE = 1 << 3,
    GATE_RESUME_REQUESTS = 1 << 4, /* those that need the lock */
    GATE_FAIL_REQUESTS = 1 << 5,
    GATE_ALLOW_RELEASE = 1 << 6,

    /* Slow: each ends in an event. */
    GATE_DRAIN = 1 << 7, /* takes the grant back, and waits for its writes */
    GATE_YIELD = 1 << 8,
    GATE_ACQUIRE = 1 << 9,
    GATE_INSPECT = 1 << 10,
    GATE_MAKE_GRANT = 1 << 11,

    GATE_FINISH = 1 << 12, /* no slow action follows */
};

enum gate_phase {
    GATE_UNSTARTED,
    GATE_IDLE,
    GATE_INSPECTING,
    GATE_YIELDING,
    GATE_ACQUIRING,
    GATE_GRANTING,
    GATE_OPEN, /* direct writes may start */
    GATE_DRAINING,
    GATE_FINISHED,
};

/* Starts zeroed. */
struct gate {
    enum gate_phase phase;
    bool stopped, served, writable, inspection_failed, quiesced;
    /* What is due. */
    bool header_changed, quiesce_unanswered, lock_requested, lock_needed, grant_wanted, release_wanted;
};

/* Returns a set of actions. The outcome of the inspection at opening is the one such event that may come unasked. */
unsigned gate_step(struct gate *gate, enum gate_event event);
