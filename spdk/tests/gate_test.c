#include "direct/gate.h"

#include "tests/test.h"

#define SLOW_ACTIONS (GATE_DRAIN | GATE_YIELD | GATE_ACQUIRE | GATE_INSPECT | GATE_MAKE_GRANT)
#define LOCK_ACTIONS (GATE_YIELD | GATE_ACQUIRE | GATE_MAKE_GRANT)

static struct gate open_gate(void)
{
    struct gate gate = {0};

    gate_step(&gate, GATE_FOUND_WRITABLE);
    gate_step(&gate, GATE_STARTED);
    gate_step(&gate, GATE_SERVED);
    assert_int_equal(gate_step(&gate, GATE_GRANT_WANTED), GATE_MAKE_GRANT);
    assert_int_equal(gate_step(&gate, GATE_GRANT_MADE), GATE_PUBLISH_GRANT);
    return gate;
}

TEST(a_snapshot_is_answered_after_the_drain_and_keeps_the_gate_shut)
{
    struct gate gate = open_gate();

    assert_int_equal(gate_step(&gate, GATE_QUIESCED), GATE_DRAIN);
    assert_int_equal(gate_step(&gate, GATE_DRAINED), GATE_DISCARD_GRANT | GATE_LIFT_BARRIER | GATE_ANSWER_QUIESCE);
    assert_int_equal(gate_step(&gate, GATE_GRANT_WANTED), 0);
    assert_int_equal(gate_step(&gate, GATE_UNQUIESCED), GATE_MAKE_GRANT);
}

TEST(the_lock_is_yielded_after_the_drain_and_before_it_is_taken_again)
{
    struct gate gate = open_gate();

    assert_int_equal(gate_step(&gate, GATE_LOCK_NEEDED), GATE_DRAIN);
    assert_int_equal(gate_step(&gate, GATE_LOCK_REQUESTED), 0);
    assert_int_equal(gate_step(&gate, GATE_DRAINED) & SLOW_ACTIONS, GATE_YIELD);
    assert_int_equal(gate_step(&gate, GATE_YIELDED), GATE_ACQUIRE);
    assert_int_equal(gate_step(&gate, GATE_ACQUIRED), GATE_RESUME_REQUESTS);
}

/* The world around the gate, as its events and actions have left it. */
struct world {
    struct gate gate;
    unsigned slow_action;
    bool served, stopped, finished, quiesced, writable;
    bool granted, writing; /* direct writes may start; they may be in flight */
    bool header_unseen, inspection_outdated;
    bool quiesce_waits, requests_wait, release_waits, stranger_waits;
    unsigned grants;
};

static void carry_out(struct world *world, unsigned actions)
{
    if (actions & GATE_PUBLISH_GRANT) {
        assert_false(world->writing);
        world->granted = world->writing = true;
        world->grants++;
    }
    if (actions & GATE_LIFT_BARRIER)
        assert_false(world->writing);
    if (actions & GATE_ANSWER_QUIESCE) {
        assert_true(world->quiesce_waits && !world->writing);
        world->quiesce_waits = false;
    }
    if (actions & (GATE_RESUME_REQUESTS | GATE_FAIL_REQUESTS))
        world->requests_wait = false;
    if (actions & GATE_ALLOW_RELEASE) {
        assert_true(world->release_waits && !world->writing && !(world->slow_action & LOCK_ACTIONS));
        world->release_waits = false;
    }
    if (actions & (SLOW_ACTIONS | GATE_FINISH)) {
        assert_true(!world->slow_action && !world->finished);
        assert_int_equal(__builtin_popcount(actions & (SLOW_ACTIONS | GATE_FINISH)), 1);
        assert_int_equal(world->writing, (actions & GATE_DRAIN) != 0);
        assert_true(world->served || !(actions & (GATE_ACQUIRE | GATE_MAKE_GRANT)));
        world->slow_action = actions & SLOW_ACTIONS;
        world->finished = actions & GATE_FINISH;
        world->granted = false;
    }
    if (actions & GATE_INSPECT)
        world->inspection_outdated = false;
    if (world->granted)
        assert_true(world->served && world->writable && !world->stopped && !world->quiesced && !world->header_unseen &&
                    !world->stranger_waits && !world->requests_wait);
}

static void end_slow_action(struct world *world)
{
    unsigned action = world->slow_action;
    enum gate_event outcome = below(5) ? GATE_GRANT_MADE : GATE_GRANT_FAILED;

    world->slow_action = 0;
    if (action == GATE_DRAIN) {
        world->writing = false;
        outcome = GATE_DRAINED;
    } else if (action == GATE_YIELD) {
        world->stranger_waits = false;
        outcome = GATE_YIELDED;
    } else if (action == GATE_ACQUIRE) {
        outcome = GATE_ACQUIRED;
    } else if (action == GATE_INSPECT) {
        outcome = below(4) ? GATE_FOUND_WRITABLE : GATE_FOUND_UNWRITABLE + below(2);
        world->writable = outcome == GATE_FOUND_WRITABLE;
        world->header_unseen = world->inspection_outdated;
    }
    carry_out(world, gate_step(&world->gate, outcome));
}

static bool can_happen(const struct world *world, enum gate_event event)
{
    switch (event) {
    case GATE_STOPPED:
        return !world->stopped && !world->requests_wait && !below(50);
    case GATE_SERVED:
        return !world->served && !world->stopped;
    case GATE_WITHDRAWN:
        return !below(4);
    case GATE_RELEASE_WANTED:
        return !world->served;
    case GATE_LOCK_NEEDED:
        return !world->stopped;
    case GATE_QUIESCED:
        return !world->quiesced;
    case GATE_UNQUIESCED:
        return !world->quiesce_waits;
    default:
        return true;
    }
}

static void happen(struct world *world, enum gate_event event)
{
    world->stopped |= event == GATE_STOPPED;
    world->release_waits |= event == GATE_RELEASE_WANTED;
    world->requests_wait |= event == GATE_LOCK_NEEDED;
    world->stranger_waits |= event == GATE_LOCK_REQUESTED;
    world->quiesce_waits |= event == GATE_QUIESCED;
    if (event == GATE_SERVED || event == GATE_WITHDRAWN)
        world->served = event == GATE_SERVED;
    if (event == GATE_QUIESCED || event == GATE_UNQUIESCED)
        world->quiesced = event == GATE_QUIESCED;
    if (event == GATE_HEADER_CHANGED)
        world->header_unseen = world->inspection_outdated = true;
    carry_out(world, gate_step(&world->gate, event));
}

TEST(any_history_is_safe_and_leaves_nobody_waiting)
{
    unsigned grants = 0;

    for (unsigned seed = 0; seed < 5000; seed++) {
        struct world world = {.writable = true};

        srandom(seed);
        gate_step(&world.gate, GATE_FOUND_WRITABLE);
        gate_step(&world.gate, GATE_STARTED);
        for (int step = below(300); step > 0; step--) {
            enum gate_event event = GATE_STOPPED + below(GATE_GRANT_VOIDED);

            if (world.slow_action && below(4))
                end_slow_action(&world);
            else if (can_happen(&world, event))
                happen(&world, event);
        }
        for (int rest = 0; world.slow_action; rest++) {
            assert_uint_in_range(rest, 0, 8);
            end_slow_action(&world);
        }
        assert_false(world.quiesce_waits || world.requests_wait || world.release_waits);
        assert_int_equal(world.finished, world.stopped);
        assert_true(world.stopped || !(world.stranger_waits || world.header_unseen));
        grants += world.grants;
    }
    assert_true(grants > 5000);
}

TEST(a_void_grant_is_drained)
{
    struct gate gate = open_gate();

    assert_int_equal(gate_step(&gate, GATE_GRANT_VOIDED), GATE_DRAIN);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_snapshot_is_answered_after_the_drain_and_keeps_the_gate_shut),
        cmocka_unit_test(the_lock_is_yielded_after_the_drain_and_before_it_is_taken_again),
        cmocka_unit_test(a_void_grant_is_drained),
        cmocka_unit_test(any_history_is_safe_and_leaves_nobody_waiting),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
