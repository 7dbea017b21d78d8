#include "direct/gate.h"

#include <assert.h>

static bool may_be_open(const struct gate *gate)
{
    return gate->served && gate->writable && !gate->stopped && !gate->header_changed && !gate->quiesced &&
           !gate->lock_requested && !gate->lock_needed && !gate->release_wanted;
}

static void end_phase(struct gate *gate, enum gate_phase phase)
{
    assert(gate->phase == phase);
    gate->phase = GATE_IDLE;
}

static void end_inspection(struct gate *gate, enum gate_event outcome)
{
    if (gate->phase != GATE_UNSTARTED)
        end_phase(gate, GATE_INSPECTING);
    gate->writable = outcome == GATE_FOUND_WRITABLE;
    gate->inspection_failed = outcome == GATE_INSPECTION_FAILED;
}

static unsigned end_slow_action(struct gate *gate, enum gate_event event)
{
    switch (event) {
    case GATE_YIELDED:
        /* The lock is free now, which answers the requests that came meanwhile too. */
        end_phase(gate, GATE_YIELDING);
        gate->lock_requested = false;
        return 0;
    case GATE_ACQUIRED:
        end_phase(gate, GATE_ACQUIRING);
        gate->lock_needed = false;
        return GATE_RESUME_REQUESTS;
    case GATE_GRANT_MADE:
    case GATE_GRANT_FAILED:
        end_phase(gate, GATE_GRANTING);
        gate->grant_wanted = false;
        if (event == GATE_GRANT_FAILED || !may_be_open(gate))
            return GATE_DISCARD_GRANT;
        gate->phase = GATE_OPEN;
        return GATE_PUBLISH_GRANT;
    case GATE_DRAINED:
        end_phase(gate, GATE_DRAINING);
        gate->grant_wanted = false;
        return GATE_DISCARD_GRANT | GATE_LIFT_BARRIER;
    default:
        end_inspection(gate, event);
        return 0;
    }
}

static unsigned take_event(struct gate *gate, enum gate_event event)
{
    switch (event) {
    case GATE_STARTED:
        end_phase(gate, GATE_UNSTARTED);
        return 0;
    case GATE_STOPPED:
        gate->stopped = true;
        return 0;
    case GATE_SERVED:
        gate->served = true;
        gate->header_changed |= gate->inspection_failed;
        return 0;
    case GATE_WITHDRAWN:
        gate->served = gate->lock_needed = gate->grant_wanted = false;
        return GATE_FAIL_REQUESTS;
    case GATE_RELEASE_WANTED:
        gate->release_wanted = true;
        return 0;
    case GATE_LOCK_NEEDED:
        gate->lock_needed = gate->served;
        return gate->served ? 0 : GATE_FAIL_REQUESTS;
    case GATE_HEADER_CHANGED:
        gate->header_changed = true;
        return 0;
    case GATE_UNQUIESCED:
        gate->quiesced = false;
        return 0;
    case GATE_QUIESCED:
        gate->quiesced = gate->quiesce_unanswered = true;
        return 0;
    case GATE_LOCK_REQUESTED:
        gate->lock_requested = true;
        return 0;
    case GATE_GRANT_WANTED:
        gate->grant_wanted = gate->served;
        return 0;
    case GATE_GRANT_VOIDED:
        return 0;
    default:
        return end_slow_action(gate, event);
    }
}

static unsigned begin(struct gate *gate, enum gate_phase phase, enum gate_action action)
{
    gate->phase = phase;
    return action;
}

static unsigned begin_what_is_due(struct gate *gate)
{
    if (gate->stopped)
        return begin(gate, GATE_FINISHED, GATE_FINISH);
    if (gate->lock_requested)
        return begin(gate, GATE_YIELDING, GATE_YIELD);
    if (gate->lock_needed)
        return begin(gate, GATE_ACQUIRING, GATE_ACQUIRE);
    if (gate->header_changed) {
        gate->header_changed = false;
        return begin(gate, GATE_INSPECTING, GATE_INSPECT);
    }
    if (gate->grant_wanted && may_be_open(gate))
        return begin(gate, GATE_GRANTING, GATE_MAKE_GRANT);
    return 0;
}

unsigned gate_step(struct gate *gate, enum gate_event event)
{
    unsigned actions = take_event(gate, event);

    if (gate->phase == GATE_OPEN && (event == GATE_GRANT_VOIDED || !may_be_open(gate)))
        actions |= begin(gate, GATE_DRAINING, GATE_DRAIN);
    bool writing = gate->phase == GATE_OPEN || gate->phase == GATE_DRAINING;
    bool locking = gate->phase == GATE_YIELDING || gate->phase == GATE_ACQUIRING || gate->phase == GATE_GRANTING;
    if (gate->quiesce_unanswered && !writing) {
        gate->quiesce_unanswered = false;
        actions |= GATE_ANSWER_QUIESCE;
    }
    if (gate->release_wanted && !writing && !locking) {
        gate->release_wanted = false;
        actions |= GATE_ALLOW_RELEASE;
    }
    if (gate->phase == GATE_IDLE)
        actions |= begin_what_is_due(gate);
    return actions;
}
