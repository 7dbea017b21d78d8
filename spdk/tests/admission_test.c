/* Admission with its order and its limits, on one lane. The engines, the clock and SPDK's threads are stand-ins. */
#include "bdev/admission.h"

#include "bdev/command.h"
#include "bdev/copy.h"
#include "bdev/dispatch.h"
#include "bdev/room.h"
#include "rbd/fenced.h"
#include "rbd/lease.h"
#include "rbd/presence.h"
#include "tests/test.h"
#include "util/clock.h"

#define UNANSWERED 1
#define MIB (1 << 20)

struct command {
    enum rbd_operation operation;
    uint64_t offset, length;
    bool sent;
    int result;
    struct spdk_bdev_io bdev_io;
    struct rbd_io io;
};

static struct rbd_bdev g_rbd;
static struct {
    _Alignas(8) uint8_t header[SPDK_IO_CHANNEL_STRUCT_SIZE];
    struct lane lane;
} g_channel;
static struct reactor g_reactor;
static void (*g_on_alarm)(void *reactor);
static struct rbd_request_queue g_letters;
static uint64_t g_now_ns, g_alarm_ns;
static bool g_lease, g_presence;
static unsigned g_recalls;
static uint32_t g_fullness_changes;
static struct alarm {
    void (*ring)(void *arg);
    bool is_set;
} g_room_alarm;
static struct job *g_job;

int __wrap_clock_gettime(clockid_t clock, struct timespec *now);

int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
    *now = (struct timespec){g_now_ns / NS_PER_SEC, g_now_ns % NS_PER_SEC};
    return 0;
}

static struct command *command_of(struct rbd_io *io)
{
    return SPDK_CONTAINEROF(io, struct command, io);
}

void command_parse(struct rbd_io *io)
{
    struct command *command = command_of(io);
    struct range whole = {command->offset, command->offset + command->length};

    io->request = (struct rbd_request){command->operation, command->offset, command->length};
    *(rbd_changes_data(command->operation) ? &io->claim.changed : &io->claim.read) = whole;
}

void command_answer(struct rbd_io *io, int result)
{
    assert_int_equal(command_of(io)->result, UNANSWERED);
    command_of(io)->result = result;
}

void dispatch(struct rbd_io *io, void (*done)(struct rbd_io *io, int result))
{
    assert_false(command_of(io)->sent);
    if (room_is_lacking(&g_rbd, &io->request))
        return done(io, -ENOSPC);
    command_of(io)->sent = true;
    io->dispatched = done;
}

/* No command here is a long copy. */
void copy_choose_step(struct rbd_io *io)
{
    fail();
}

struct rbd_bdev *copy_find_source(struct rbd_io *io)
{
    fail();
    return NULL;
}

int copy_take_source(struct rbd_io *io)
{
    fail();
    return 0;
}

void copy_drop_source(struct rbd_io *io)
{
    fail();
}

bool copy_advance(struct rbd_io *io)
{
    fail();
    return false;
}

void dispatch_recall(struct lane *lane)
{
    g_recalls++;
}

void rbd_request_send_home(struct rbd_request *request)
{
    STAILQ_INSERT_TAIL(&g_letters, request, entry);
}

void alarm_set(struct alarm *alarm, uint64_t when_ns)
{
    if (alarm == &g_room_alarm)
        alarm->is_set = true;
    else
        g_alarm_ns = spdk_min(g_alarm_ns, when_ns);
}

struct alarm *alarm_open(void (*ring)(void *arg), void *arg)
{
    g_room_alarm = (struct alarm){ring};
    return &g_room_alarm;
}

void alarm_close(struct alarm *alarm)
{
}

uint32_t ceph_fullness_changes(const struct ceph_fullness *fullness)
{
    return g_fullness_changes;
}

void post_to_app_thread(struct letter *letter)
{
    letter->deliver(letter);
}

void job_start(struct job *job)
{
    g_job = job;
}

int rados_wait_for_latest_osdmap(rados_t rados)
{
    return 0;
}

int exit_if_fenced(int rc)
{
    return rc;
}

bool lease_is_valid(void)
{
    return g_lease;
}

bool presence_is_known(struct rbd_image *image)
{
    return g_presence;
}

void lanes_init(void (*on_alarm)(void *reactor))
{
    g_on_alarm = on_alarm;
}

void lanes_visit(struct rbd_bdev *rbd, void (*visit)(struct lane *lane))
{
    visit(&g_channel.lane);
}

void lanes_fini(void)
{
}

void lanes_wait_until_empty(struct rbd_bdev *rbd, struct drain *drain)
{
    fail_msg("no test here sends a reset");
}

void spdk_bdev_io_get_buf(struct spdk_bdev_io *bdev_io, spdk_bdev_io_get_buf_cb done, uint64_t length)
{
    fail_msg("no test here needs a buffer");
}

void lane_note_returned(struct rbd_io *io)
{
}

void lane_note_answer(struct lane *lane)
{
    lane->admitted--;
}

struct spdk_thread *spdk_get_thread(void)
{
    return NULL;
}

bool spdk_thread_is_app_thread(struct spdk_thread *thread)
{
    return true;
}

static void deliver_letters(void)
{
    struct rbd_request *request;

    while ((request = STAILQ_FIRST(&g_letters))) {
        STAILQ_REMOVE_HEAD(&g_letters, entry);
        request->done(request);
    }
}

static void pass_ms(unsigned ms)
{
    uint64_t end_ns = g_now_ns + ms * NS_PER_MS;

    while (g_alarm_ns <= end_ns) {
        g_now_ns = g_alarm_ns;
        g_alarm_ns = UINT64_MAX;
        g_on_alarm(&g_reactor);
        deliver_letters();
    }
    g_now_ns = end_ns;
}

static void submit(struct command *command, enum rbd_operation operation, uint64_t offset, uint64_t length)
{
    *command = (struct command){operation, offset, length, .result = UNANSWERED};
    command->bdev_io.type = SPDK_BDEV_IO_TYPE_WRITE; /* admission asks only whether it is a flush or a reset */
    assert_ptr_equal(command->bdev_io.driver_ctx, &command->io);
    admission_submit((struct spdk_io_channel *)&g_channel, &command->bdev_io);
}

static void ceph_answers(struct command *command)
{
    assert_true(command->sent);
    command->io.dispatched(&command->io, 0);
    deliver_letters();
}

static void ceph_refuses(struct command *command)
{
    assert_true(command->sent);
    command->sent = false;
    command->io.dispatched(&command->io, -EDQUOT);
}

static void look_for_room(void)
{
    assert_true(g_room_alarm.is_set);
    g_room_alarm.is_set = false;
    g_room_alarm.ring(NULL);
    deliver_letters();
}

static void assert_room_is_unwatched(void)
{
    look_for_room();
    assert_true(!g_room_alarm.is_set && g_rbd.image.users == 1);
}

static void limit(enum limit which, uint64_t per_second)
{
    uint64_t limits[LIMIT_COUNT] = {0};

    limits[which] = per_second;
    admission_set_limits(&g_rbd, limits, 0);
}

static int set_up(void **state)
{
    static struct rbd_client client;
    struct lane *lane = &g_channel.lane;

    g_rbd = (struct rbd_bdev){.admission.serving = true, .image.size_bytes = 1024 * MIB};
    g_rbd.image.client = &client;
    g_rbd.image.users = 1;
    g_rbd.image.full_try = true;
    g_fullness_changes = 0;
    order_init(&g_rbd.admission.order);
    *lane = (struct lane){&g_rbd, .reactor = &g_reactor};
    TAILQ_INIT(&lane->waiting);
    TAILQ_INIT(&lane->throttled[DIRECTION_READ]);
    TAILQ_INIT(&lane->throttled[DIRECTION_WRITE]);
    g_reactor = (struct reactor){0};
    TAILQ_INIT(&g_reactor.awaiting_proof);
    STAILQ_INIT(&g_letters);
    g_now_ns = NS_PER_SEC;
    g_alarm_ns = UINT64_MAX;
    g_lease = g_presence = true;
    g_recalls = 0;
    admission_init();
    return 0;
}

TEST(a_write_goes_only_when_ceph_has_answered_the_one_before)
{
    struct command first, second;

    submit(&first, RBD_WRITE, 0, 4096);
    submit(&second, RBD_ZERO, 512, 512);
    assert_true(first.sent && !second.sent);
    ceph_answers(&first);
    assert_true(first.result == 0 && second.sent);
}

TEST(a_throttled_write_keeps_its_place)
{
    struct command large, throttled, unlimited;

    limit(LIMIT_WRITTEN_BYTES, MIB);
    submit(&large, RBD_WRITE, 0, MIB);
    submit(&throttled, RBD_WRITE, MIB, 512);
    submit(&unlimited, RBD_COMPARE_AND_WRITE, MIB, 512);
    pass_ms(990);
    assert_true(large.sent && !throttled.sent && !unlimited.sent);
    pass_ms(20);
    assert_true(throttled.sent && !unlimited.sent);
    ceph_answers(&throttled);
    assert_true(unlimited.sent);
}

TEST(each_limit_lets_its_rate_through_and_spares_the_other_direction)
{
    static struct command commands[400];
    static const struct {
        enum limit limit;
        uint64_t per_second;
        unsigned reads, writes;
    } CASES[] = {{LIMIT_COMMANDS, 1000, 50, 50},
                 {LIMIT_BYTES, 1000 * 4096, 50, 50},
                 {LIMIT_READ_BYTES, 1000 * 4096, 100, 200},
                 {LIMIT_WRITTEN_BYTES, 1000 * 4096, 200, 100}};

    for (size_t c = 0; c < SPDK_COUNTOF(CASES); c++) {
        unsigned sent[2] = {0};

        set_up(state);
        limit(CASES[c].limit, CASES[c].per_second);
        pass_ms(5000); /* which earns nothing */
        for (size_t i = 0; i < SPDK_COUNTOF(commands); i++)
            submit(&commands[i], i % 2 ? RBD_WRITE : RBD_READ, i * 4096, 4096);
        pass_ms(99);
        for (size_t i = 0; i < SPDK_COUNTOF(commands); i++)
            sent[i % 2] += commands[i].sent;
        assert_int_equal(sent[0], CASES[c].reads);
        assert_int_equal(sent[1], CASES[c].writes);
        limit(CASES[c].limit, 0);
        assert_true(commands[398].sent && commands[399].sent);
    }
}

TEST(a_withdrawal_fails_whatever_waits_and_leaves_what_was_sent)
{
    struct command sent, behind, further_behind, throttled, held, late;

    limit(LIMIT_BYTES, MIB);
    submit(&sent, RBD_WRITE, 0, MIB);
    submit(&behind, RBD_WRITE, 0, 512);
    submit(&further_behind, RBD_WRITE, 0, 512);
    submit(&throttled, RBD_WRITE, MIB, 512);
    admission_hold(&g_rbd);
    submit(&held, RBD_READ, 2 * MIB, 512);
    admission_set_serving(&g_rbd, false);
    submit(&late, RBD_READ, 0, 512);
    deliver_letters();
    struct command *failed[] = {&behind, &further_behind, &throttled, &held, &late};
    for (size_t i = 0; i < SPDK_COUNTOF(failed); i++)
        assert_true(failed[i]->result == -EWITHDRAWN && !failed[i]->sent);
    assert_true(sent.result == UNANSWERED && g_channel.lane.admitted == 1 && g_recalls == 1);
    ceph_answers(&sent);
    admission_set_serving(&g_rbd, true);
    admission_release(&g_rbd);
    pass_ms(5000);
    assert_true(sent.result == 0 && !throttled.sent && g_channel.lane.counters.waiting == 0);
}

TEST(held_commands_go_in_their_order)
{
    struct command first, second;

    admission_hold(&g_rbd);
    submit(&first, RBD_WRITE, 0, 512);
    submit(&second, RBD_WRITE, 0, 512);
    assert_false(first.sent);
    admission_release(&g_rbd);
    assert_true(first.sent && !second.sent);
}

TEST(a_write_that_waited_is_checked_again)
{
    struct command first, second;

    submit(&first, RBD_WRITE, MIB, 512);
    submit(&second, RBD_WRITE, MIB, 512);
    g_rbd.image.size_bytes = MIB;
    ceph_answers(&first);
    assert_true(second.result == -ERANGE && !second.sent);
}

TEST(an_answer_waits_for_its_proof)
{
    struct command unfenced, removed;

    submit(&unfenced, RBD_READ, 0, 512);
    submit(&removed, RBD_READ, 0, 512);
    unfenced.io.request.needs_lease = removed.io.request.needs_presence = true;
    g_lease = g_presence = false;
    ceph_answers(&unfenced);
    ceph_answers(&removed);
    pass_ms(100);
    assert_true(unfenced.result == UNANSWERED && removed.result == UNANSWERED);
    g_lease = true;
    pass_ms(2);
    assert_true(unfenced.result == 0 && removed.result == UNANSWERED);
    g_rbd.image.gone = true;
    pass_ms(2);
    assert_int_equal(removed.result, -ENOENT);
    assert_int_equal(g_alarm_ns, UINT64_MAX);
}

TEST(changes_wait_for_room_in_their_order_and_go_in_batches)
{
    static struct command refused, behind, read, others[100];

    submit(&refused, RBD_WRITE, 0, 512);
    g_fullness_changes++;
    ceph_refuses(&refused);
    submit(&behind, RBD_WRITE, 0, 512);
    submit(&read, RBD_READ, 0, 512);
    for (int i = 0; i < 100; i++)
        submit(&others[i], RBD_WRITE, MIB + i * 512, 512);
    look_for_room();
    assert_true(read.sent && !refused.sent && !others[0].sent && refused.result == UNANSWERED);
    assert_int_equal(g_channel.lane.counters.waiting, 102);
    g_fullness_changes++;
    look_for_room();
    assert_true(refused.sent && !behind.sent && others[0].sent && !others[99].sent);
    ceph_answers(&refused);
    assert_true(refused.result == 0 && behind.sent);
    while (!others[99].sent)
        look_for_room();
    assert_room_is_unwatched();
}

TEST(a_withdrawal_fails_what_waits_for_room)
{
    struct command waiting, refused_later;

    submit(&refused_later, RBD_WRITE, MIB, 512);
    g_fullness_changes++;
    submit(&waiting, RBD_WRITE, 0, 512);
    admission_set_serving(&g_rbd, false);
    ceph_refuses(&refused_later);
    assert_true(waiting.result == -EWITHDRAWN && refused_later.result == -EWITHDRAWN);
    assert_room_is_unwatched();
}

TEST(only_the_changes_in_its_way_give_way_to_a_deallocation)
{
    struct command first, second, deallocation, later;

    g_fullness_changes++;
    submit(&first, RBD_WRITE, 0, 1024);
    submit(&second, RBD_WRITE, 512, 1024);
    submit(&deallocation, RBD_ZERO, 1024, MIB);
    submit(&later, RBD_WRITE, 2048, 512);
    look_for_room();
    assert_true(first.result == UNANSWERED && second.result == -EGAVEWAY && deallocation.sent);
    ceph_answers(&deallocation);
    look_for_room();
    assert_true(first.result == UNANSWERED && later.result == UNANSWERED);
    admission_orphan_changes(&g_rbd);
    look_for_room();
    assert_true(first.result == -EGAVEWAY && later.result == -EGAVEWAY);
    assert_room_is_unwatched();
}

TEST(a_clone_is_written_only_once_librbd_has_the_map_that_made_room)
{
    struct command write;

    g_rbd.image.is_clone = true;
    g_fullness_changes += 2;
    submit(&write, RBD_WRITE, 0, 512);
    look_for_room();
    look_for_room();
    assert_false(write.sent);
    g_job->run(g_job);
    g_job->done(g_job);
    look_for_room();
    assert_true(write.sent);
    assert_room_is_unwatched();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_write_goes_only_when_ceph_has_answered_the_one_before, set_up),
        cmocka_unit_test_setup(a_throttled_write_keeps_its_place, set_up),
        cmocka_unit_test_setup(each_limit_lets_its_rate_through_and_spares_the_other_direction, set_up),
        cmocka_unit_test_setup(a_withdrawal_fails_whatever_waits_and_leaves_what_was_sent, set_up),
        cmocka_unit_test_setup(held_commands_go_in_their_order, set_up),
        cmocka_unit_test_setup(a_write_that_waited_is_checked_again, set_up),
        cmocka_unit_test_setup(an_answer_waits_for_its_proof, set_up),
        cmocka_unit_test_setup(changes_wait_for_room_in_their_order_and_go_in_batches, set_up),
        cmocka_unit_test_setup(a_withdrawal_fails_what_waits_for_room, set_up),
        cmocka_unit_test_setup(only_the_changes_in_its_way_give_way_to_a_deallocation, set_up),
        cmocka_unit_test_setup(a_clone_is_written_only_once_librbd_has_the_map_that_made_room, set_up),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
