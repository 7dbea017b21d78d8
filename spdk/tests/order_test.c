#include "bdev/order.h"

#include "tests/test.h"

#define MIB (UINT64_C(1) << 20)

struct command {
    struct claim claim;
    atomic_bool has_turn;
    bool entered, stopped, orphan;
    bool waits_for[64]; /* the model's opinion */
};

static struct order g_order;

static void turn_came(struct claim *claim)
{
    struct command *command = SPDK_CONTAINEROF(claim, struct command, claim);

    assert_false(command->stopped);
    assert_false(atomic_exchange(&command->has_turn, true));
}

static bool enter(struct command *command, struct range changed, struct range read)
{
    *command = (struct command){{changed, read, turn_came}, .entered = true};
    bool now = order_enter(&g_order, &command->claim) == ORDER_NOW;
    if (now)
        command->has_turn = true;
    return now;
}

static bool write_at(struct command *command, uint64_t start, uint64_t length)
{
    return enter(command, (struct range){start, start + length}, (struct range){0});
}

static bool read_at(struct command *command, uint64_t start, uint64_t length)
{
    return enter(command, (struct range){0}, (struct range){start, start + length});
}

static void leave(struct command *command)
{
    order_leave(&g_order, &command->claim);
    command->entered = false;
}

TEST(overlapping_writes_take_turns_and_neighbours_do_not_wait)
{
    struct command first, second, third, neighbour, same_bucket;

    order_init(&g_order);
    assert_true(write_at(&first, MIB - 512, 1024));
    assert_false(write_at(&second, MIB, 512));
    assert_false(write_at(&third, MIB - 512, 1024));
    assert_true(write_at(&neighbour, MIB + 512, 512));
    assert_true(write_at(&same_bucket, MIB + ORDER_BUCKETS * ORDER_REGION_BYTES, 512));
    leave(&first);
    assert_true(second.has_turn && !third.has_turn);
    leave(&second);
    assert_true(third.has_turn);
}

TEST(a_read_waits_only_for_orphans)
{
    struct command orphan, live, before, after, elsewhere, next;

    order_init(&g_order);
    write_at(&orphan, 0, 512);
    assert_true(read_at(&before, 0, 512));
    order_orphan_all(&g_order);
    write_at(&live, 512, 512);
    assert_true(read_at(&elsewhere, 512, 512));
    assert_false(read_at(&after, 0, 1024));
    assert_true(write_at(&next, 1024, 512));
    leave(&orphan);
    assert_true(after.has_turn);
}

/* Two queues of deallocations can bring that many, and a reactor that is kept for seconds loses the lease. */
TEST(a_long_line_for_one_range_takes_little_time)
{
    static struct command line[65536];
    clock_t began = clock();

    order_init(&g_order);
    for (size_t i = 0; i < SPDK_COUNTOF(line); i++)
        assert_int_equal(write_at(&line[i], 0, 512), i == 0);
    for (size_t i = 0; i < SPDK_COUNTOF(line); i++) {
        assert_true(line[i].has_turn);
        leave(&line[i]);
    }
    assert_true(clock() - began < CLOCKS_PER_SEC);
}

static bool meet(struct range a, struct range b)
{
    return a.start < a.end && b.start < b.end && a.start < b.end && b.start < a.end;
}

static bool must_wait(const struct command *later, const struct command *earlier)
{
    const struct claim *a = &earlier->claim, *b = &later->claim;

    if (a->changed.end == 0)
        return false;
    if (b->changed.end == 0)
        return earlier->orphan && meet(a->changed, b->read);
    return meet(a->changed, b->changed) || meet(a->changed, b->read) || meet(a->read, b->changed);
}

static struct range any_range(void)
{
    static const uint64_t LENGTHS[] = {512, 512, 4096, MIB, 3 * MIB, 63 * MIB, 64 * MIB, 1000 * MIB};
    uint64_t start = (below(4) * 62 + below(4)) * MIB + (below(2) ? below(4) : 2044 + below(4)) * 512;

    return (struct range){start, start + LENGTHS[below(below(4) ? 4 : SPDK_COUNTOF(LENGTHS))]};
}

static void take_a_step(struct command *commands, unsigned count)
{
    unsigned chosen = below(count);
    struct command *command = &commands[chosen];

    if (!below(40)) {
        order_orphan_all(&g_order);
        for (unsigned i = 0; i < count; i++)
            commands[i].orphan = true;
    } else if (!command->entered) {
        unsigned kind = below(4); /* a read, a copy, or a write */

        enter(command, kind == 0 ? (struct range){0} : any_range(), kind < 2 ? any_range() : (struct range){0});
        for (unsigned i = 0; i < count; i++)
            command->waits_for[i] = i != chosen && commands[i].entered && must_wait(command, &commands[i]);
    } else if (command->has_turn || !below(8)) {
        command->stopped = order_stop_waiting(&command->claim) && !command->has_turn;
        assert_true(command->stopped != command->has_turn);
        leave(command);
        for (unsigned i = 0; i < count; i++)
            commands[i].waits_for[chosen] = false;
    }
}

TEST(turns_match_a_plain_model)
{
    static struct command commands[24];

    order_init(&g_order);
    srandom(1);
    for (int step = 0; step < 100000; step++) {
        take_a_step(commands, SPDK_COUNTOF(commands));
        for (struct command *each = commands; each < commands + SPDK_COUNTOF(commands); each++) {
            if (each->entered)
                assert_int_equal(each->has_turn, !memchr(each->waits_for, true, sizeof(each->waits_for)));
        }
    }
    for (unsigned i = 0; i < SPDK_COUNTOF(commands); i++) {
        if (commands[i].entered)
            leave(&commands[i]);
    }
}

#define THREADS 8
#define ROUNDS 3000
#define CELLS 4

static unsigned g_cells[CELLS]; /* plain, so that only the order keeps the additions apart */

static void *add_to_cells(void *arg)
{
    unsigned seed = (uintptr_t)arg;
    uintptr_t added = 0;

    for (int round = 0; round < ROUNDS; round++) {
        unsigned first = rand_r(&seed) % CELLS, count = 1 + rand_r(&seed) % (CELLS - first);
        struct command command;

        write_at(&command, first * MIB, count * MIB);
        if (command.has_turn || rand_r(&seed) % 4 || !order_stop_waiting(&command.claim)) {
            while (!command.has_turn)
                sched_yield();
            for (unsigned i = first; i < first + count; i++, added++) {
                unsigned value = g_cells[i];

                if (round % 16 == 0)
                    sched_yield();
                g_cells[i] = value + 1;
            }
        }
        leave(&command);
    }
    return (void *)added;
}

TEST(threads_never_hold_one_range_together)
{
    pthread_t threads[THREADS];
    uintptr_t added = 0, found = 0;

    order_init(&g_order);
    for (uintptr_t i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, add_to_cells, (void *)i);
    for (int i = 0; i < THREADS; i++) {
        void *count;

        pthread_join(threads[i], &count);
        added += (uintptr_t)count;
    }
    for (int i = 0; i < CELLS; i++)
        found += g_cells[i];
    assert_int_equal(found, added);
    assert_true(added > ROUNDS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(overlapping_writes_take_turns_and_neighbours_do_not_wait),
        cmocka_unit_test(a_read_waits_only_for_orphans),
        cmocka_unit_test(a_long_line_for_one_range_takes_little_time),
        cmocka_unit_test(turns_match_a_plain_model),
        cmocka_unit_test(threads_never_hold_one_range_together),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
