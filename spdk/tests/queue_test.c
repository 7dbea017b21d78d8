/* Routing and resends, against stand-in OSDs on loopback sockets. */
#include "osd/queue.h"

#include "spdk/string.h"

#include "tests/fake_osd.h"
#include "tests/fake_session.h"
#include "tests/test.h"
#include "util/clock.h"

#define OSDS 2
#define PATIENCE_MS 10000
#define BANNER_BYTES 26
#define BYTES_BEFORE_SHARD 23
#define BYTES_FROM_SHARD_TO_OPS 132 /* with no prefix and no RADOS namespace */

/* Its connection is the newest one that it has accepted. */
struct osd {
    int listener, fd;
    uint32_t mode;
    struct fake_osd fake;
    unsigned requests;
    uint64_t tid; /* of the latest */
    uint32_t attempt;
    int8_t shard;
    uint16_t first_op;
    size_t skip;
    uint8_t last_of_greeting;
    unsigned control_frames;
    const struct frame_codec *codec_of_greeting;
};

struct map {
    struct ceph_map map;
    struct ceph_pool pool;
    struct ceph_pg_route pgs[OSDS];
    struct ceph_osd osds[OSDS];
};

struct trial {
    struct osd_request request;
    bool done;
};

static const struct object_set OBJECTS = {.pool = 1};
static const struct snap_context NO_SNAPSHOTS;
static uint8_t g_bytes[1024 * 1024];
static struct osd g_osds[OSDS];
static struct map g_maps[8];
static struct osd_queue *g_queue;
static struct osd_sender *g_sender;

/* Stands for a network card that is slow to finish with zero-copy sends. */
static bool g_reports_are_late;

ssize_t __real_recvmsg(int fd, struct msghdr *message, int flags);
ssize_t __wrap_recvmsg(int fd, struct msghdr *message, int flags);

ssize_t __wrap_recvmsg(int fd, struct msghdr *message, int flags)
{
    return flags & MSG_ERRQUEUE && g_reports_are_late ? -1 : __real_recvmsg(fd, message, flags);
}

static void ignore_wake(struct osd_queue *queue)
{
}

static void say(struct osd *osd)
{
    assert_int_equal(send(osd->fd, osd->fake.output, osd->fake.length, MSG_NOSIGNAL), osd->fake.length);
    osd->fake.length = 0;
}

static void hang_up(struct osd *osd)
{
    if (osd->fd >= 0)
        close(osd->fd);
    osd->fd = -1;
}

static void note_frame(struct osd *osd)
{
    struct frame_stream *stream = &osd->fake.stream;
    struct reader header = frame_first(stream), front = frame_front(stream);

    /* Hello and two authorizers come before the mode applies. */
    if (stream->decoder.tag != TAG_MESSAGE) {
        if (++osd->control_frames == 3)
            stream->codec = osd->codec_of_greeting;
        if (stream->decoder.tag == TAG_CLIENT_IDENT)
            send(osd->fd, &osd->last_of_greeting, 1, MSG_NOSIGNAL);
        return;
    }
    get_u64(&header);
    osd->tid = get_u64(&header);
    get_bytes(&front, BYTES_BEFORE_SHARD);
    osd->shard = get_u8(&front);
    get_bytes(&front, BYTES_FROM_SHARD_TO_OPS);
    osd->first_op = get_u16(&front);
    get_bytes(&front, front.left - 4 - 8);
    osd->attempt = get_u32(&front);
    osd->requests++;
}

static void listen_to(struct osd *osd)
{
    uint8_t bytes[65536];
    int fd = accept(osd->listener, NULL, NULL);

    if (fd >= 0) {
        hang_up(osd);
        osd->fd = fd;
        fake_osd_reset(&osd->fake);
        const struct frame_codec *plain = osd->fake.stream.codec;
        fake_osd_put_greeting(&osd->fake, osd->mode);
        /* A real OSD cannot finish before it has heard the client out. */
        osd->last_of_greeting = osd->fake.output[osd->mode ? --osd->fake.length : 0];
        say(osd);
        osd->codec_of_greeting = osd->fake.stream.codec;
        osd->fake.stream.codec = plain;
        osd->skip = BANNER_BYTES;
        osd->control_frames = 0;
    }
    ssize_t length = osd->fd < 0 ? 0 : recv(osd->fd, bytes, sizeof(bytes), MSG_DONTWAIT);
    struct reader input = {bytes, spdk_max(length, 0)};
    for (; osd->skip && input.left; osd->skip--)
        get_u8(&input);
    while (input.left) {
        enum frame_event event = frame_decode(&osd->fake.stream, &input);

        assert_int_not_equal(event, FRAME_CORRUPT);
        if (event == FRAME_COMPLETE)
            note_frame(osd);
    }
}

static void run_once(void)
{
    spdk_fd_group_wait(osd_queue_events(g_queue), 1);
    osd_queue_flush(g_queue);
    for (int i = 0; i < OSDS; i++)
        listen_to(&g_osds[i]);
}

#define RUN_UNTIL(condition)                                                                                           \
    for (uint64_t began = coarse_now_ms(); !(condition); run_once())                                                   \
    assert_true(coarse_now_ms() - began < PATIENCE_MS)

/* Long enough for several of the queue's ticks. */
static void run_a_while(void)
{
    uint64_t end = coarse_now_ms() + 400;

    RUN_UNTIL(coarse_now_ms() >= end);
}

static void answer(struct osd *osd, int result, size_t data_bytes)
{
    fake_osd_put_reply(&osd->fake, osd->tid, &(struct osd_reply){result, osd->attempt, true},
                       (struct iovec){"abc", data_bytes});
    say(osd);
}

/* A copy of the current map at the next epoch, for the caller to change. */
static struct map *next_map(void)
{
    struct map *map = &g_maps[g_fake_map->epoch];

    *map = *SPDK_CONTAINEROF(g_fake_map, struct map, map);
    map->map = (struct ceph_map){g_fake_map->epoch + 1, 1, OSDS, &map->pool, map->osds};
    map->pool.pgs = FAKE_PG_TABLE(map->pgs);
    g_fake_map = &map->map;
    return map;
}

static void note_done(struct osd_request *request)
{
    SPDK_CONTAINEROF(request, struct trial, request)->done = true;
}

static enum reason submit(struct trial *trial, enum osd_opcode code, uint32_t length)
{
    static const struct iovec DATA = {g_bytes, sizeof(g_bytes)};
    struct osd_call call = {&OBJECTS,
                            0,
                            code == OSD_OP_WRITE ? OSD_WRITES : OSD_READS,
                            1,
                            {{code, 0, length}},
                            {&DATA, 0, length},
                            .snaps = &NO_SNAPSHOTS};

    if (code == OSD_OP_WRITE) {
        call.ops[call.op_count++] = call.ops[0];
        call.ops[0] = (struct osd_op){OSD_OP_ASSERT_EXISTS};
    }
    *trial = (struct trial){{call, note_done}};
    return osd_submit(g_sender, &trial->request);
}

/* To OSD 0, which has it when this returns. */
static void send_bytes(struct trial *trial, enum osd_opcode code, uint32_t length)
{
    unsigned before = g_osds[0].requests;

    RUN_UNTIL(submit(trial, code, length) == REASON_NONE);
    RUN_UNTIL(g_osds[0].requests > before);
}

static void send_one(struct trial *trial, enum osd_opcode code)
{
    send_bytes(trial, code, 512);
}

static struct ceph_address listen_on_loopback(int *listener, int backlog)
{
    struct ceph_address address = {.type = 2, .socket.v4 = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}};

    *listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    assert_int_equal(bind(*listener, &address.socket.any, sizeof(address.socket.v4)), 0);
    assert_int_equal(listen(*listener, backlog), 0);
    assert_int_equal(getsockname(*listener, &address.socket.any, &(socklen_t){sizeof(address.socket)}), 0);
    return address;
}

static int set_up(void **state)
{
    struct map *map = &g_maps[0];

    *map =
        (struct map){{1, 1, OSDS, &map->pool, map->osds}, {.id = 1, .pg_count = OSDS, .pgs = FAKE_PG_TABLE(map->pgs)}};
    for (int i = 0; i < OSDS; i++) {
        map->pgs[i] = (struct ceph_pg_route){i, CEPH_NO_SHARD, 1};
        map->osds[i] = (struct ceph_osd){listen_on_loopback(&g_osds[i].listener, 8), 1};
        g_osds[i].fd = -1;
        g_osds[i].mode = CEPH_MODE_CRC;
        g_osds[i].requests = 0;
    }
    g_fake_map = &map->map;
    g_reports_are_late = false;
    g_queue = osd_queue_create(ignore_wake);
    g_sender = osd_sender_get(g_queue, NULL, &map->osds[0].address);
    return 0;
}

static int tear_down(void **state)
{
    osd_sender_put(g_sender);
    osd_queue_destroy(g_queue);
    for (int i = 0; i < OSDS; i++) {
        hang_up(&g_osds[i]);
        close(g_osds[i].listener);
        fake_osd_reset(&g_osds[i].fake);
    }
    return 0;
}

TEST(a_short_read_is_filled_with_zeros)
{
    struct trial read;

    memset(g_bytes, 'x', 513);
    send_one(&read, OSD_OP_READ);
    answer(&g_osds[0], 0, 3);
    RUN_UNTIL(read.done);
    assert_true(memcmp(g_bytes, "abc", 3) == 0 && spdk_mem_all_zero(g_bytes + 3, 509) && g_bytes[512] == 'x');
    assert_false(read.request.has_read_crc);
}

TEST(a_whole_read_comes_with_its_crc_unless_the_mode_has_none)
{
    struct trial read;

    send_bytes(&read, OSD_OP_READ, 3);
    answer(&g_osds[0], 0, 3);
    RUN_UNTIL(read.done);
    assert_true(read.request.has_read_crc && read.request.read_crc == frame_crc(FRAME_CRC_SEED, "abc", 3));
    g_osds[0].mode = CEPH_MODE_SECURE;
    hang_up(&g_osds[0]);
    run_a_while();
    send_bytes(&read, OSD_OP_READ, 3);
    answer(&g_osds[0], 0, 3);
    RUN_UNTIL(read.done);
    assert_true(read.request.result == 0 && !read.request.unanswered && !read.request.has_read_crc);
}

static void assert_ends_only_with_the_report(struct trial *write)
{
    answer(&g_osds[0], 0, 0);
    run_a_while();
    assert_false(write->done);
    g_reports_are_late = false;
    RUN_UNTIL(write->done);
    assert_true(write->request.result == 0 && !write->request.unanswered);
}

TEST(a_large_write_waits_for_the_kernel_to_give_its_data_back_until_that_has_copied_one)
{
    struct trial write;

    g_reports_are_late = true;
    send_bytes(&write, OSD_OP_WRITE, sizeof(g_bytes));
    assert_ends_only_with_the_report(&write);
    /* Loopback always copies. */
    g_reports_are_late = true;
    send_bytes(&write, OSD_OP_WRITE, sizeof(g_bytes));
    answer(&g_osds[0], 0, 0);
    RUN_UNTIL(write.done);
}

TEST(a_resent_write_waits_for_the_data_that_its_old_connection_borrowed)
{
    struct trial write;

    g_reports_are_late = true;
    send_bytes(&write, OSD_OP_WRITE, sizeof(g_bytes));
    hang_up(&g_osds[0]);
    RUN_UNTIL(g_osds[0].requests == 2);
    assert_ends_only_with_the_report(&write);
}

TEST(a_lost_write_is_resent_with_its_id_in_whatever_mode_and_a_lost_read_is_given_back)
{
    struct trial write, read;

    send_one(&write, OSD_OP_WRITE);
    uint64_t tid = g_osds[0].tid;
    send_one(&read, OSD_OP_READ);
    g_osds[0].mode = CEPH_MODE_SECURE;
    hang_up(&g_osds[0]);
    RUN_UNTIL(g_osds[0].requests == 3);
    assert_true(read.done && read.request.unanswered == REASON_CONNECTION_LOST);
    assert_true(!write.done && g_osds[0].tid == tid && g_osds[0].attempt == 1);
    answer(&g_osds[0], 0, 0);
    RUN_UNTIL(write.done);
    assert_true(write.request.result == 0 && !write.request.unanswered);
}

TEST(a_write_follows_its_pg_but_not_into_a_full_pool)
{
    struct trial write;

    send_one(&write, OSD_OP_WRITE);
    struct map *map = next_map();
    map->pgs[0] = (struct ceph_pg_route){1, CEPH_NO_SHARD, map->map.epoch};
    map->pool.writes_paused = true;
    run_a_while();
    assert_true(!write.done && g_osds[1].requests == 0);
    next_map()->pool.writes_paused = false;
    RUN_UNTIL(g_osds[1].requests && g_osds[1].tid == g_osds[0].tid);
    answer(&g_osds[1], 0, 0);
    RUN_UNTIL(write.done);
}

TEST(a_write_names_its_shard_and_follows_it_within_one_osd)
{
    struct trial write;

    send_one(&write, OSD_OP_WRITE);
    assert_true(g_osds[0].shard == -1 && g_osds[0].first_op == OSD_OP_CLEAR_OMAP);
    answer(&g_osds[0], 0, 0);
    RUN_UNTIL(write.done);

    next_map()->pgs[0].shard = 2;
    send_one(&write, OSD_OP_WRITE);
    assert_true(g_osds[0].shard == 2 && g_osds[0].first_op == OSD_OP_STAT);
    uint64_t tid = g_osds[0].tid;
    struct map *map = next_map();
    map->pgs[0] = (struct ceph_pg_route){0, 0, map->map.epoch};
    RUN_UNTIL(g_osds[0].attempt == 1);
    assert_true(g_osds[0].tid == tid && g_osds[0].shard == 0 && g_osds[0].first_op == OSD_OP_STAT);

    /* A stat alone would be a read, which the OSD does not compare with the ids of earlier writes. */
    map = next_map();
    map->pool.full = true;
    map->pgs[0].since = map->map.epoch;
    RUN_UNTIL(g_osds[0].attempt == 2);
    assert_int_equal(g_osds[0].first_op, OSD_OP_CLEAR_OMAP);
    answer(&g_osds[0], -EOPNOTSUPP, 0);
    RUN_UNTIL(write.done);
    assert_int_equal(write.request.result, -ENOSPC);
}

TEST(a_write_to_a_pool_that_fills_is_called_off_and_never_passes_for_done)
{
    struct trial write, next;

    send_one(&write, OSD_OP_WRITE);
    struct map *map = next_map();
    map->pool.full = true;
    map->pgs[0].since = map->map.epoch;
    assert_int_equal(submit(&next, OSD_OP_WRITE, 512), REASON_PG_UNAVAILABLE);
    RUN_UNTIL(g_osds[0].attempt == 1);
    assert_true(!write.done && write.request.call.data.length == 0);
    next_map()->pool.full = false;
    hang_up(&g_osds[0]);
    RUN_UNTIL(g_osds[0].attempt == 2);
    answer(&g_osds[0], 0, 0);
    RUN_UNTIL(write.done);
    assert_int_equal(write.request.result, -ENOSPC);
}

TEST(a_write_that_cannot_be_resent_is_given_back_only_when_its_copy_is_void)
{
    struct trial write;

    send_one(&write, OSD_OP_WRITE);
    g_osds[0].mode = 0;
    hang_up(&g_osds[0]);
    RUN_UNTIL(osd_queues_are_refused());
    /* As after a gap in the maps, when any PG may have changed. */
    struct map *map = next_map();
    map->pgs[0].since = map->map.epoch;
    run_a_while();
    assert_false(write.done);
    map = next_map();
    map->osds[0].up_since = map->map.epoch;
    RUN_UNTIL(write.done);
    assert_int_equal(write.request.unanswered, REASON_CONNECTION_LOST);
}

TEST(an_osd_that_requires_a_feature_that_we_lack_is_left_to_librbd)
{
    struct trial write;

    for (uint32_t mode = NEEDS_MESSENGER_FEATURE; mode <= NEEDS_CEPH_FEATURE; mode++) {
        g_osds[0].mode = mode;
        hang_up(&g_osds[0]);
        run_a_while();
        RUN_UNTIL(submit(&write, OSD_OP_WRITE, 512) == REASON_NOT_CONNECTED && osd_queues_are_refused());
        g_osds[0].mode = CEPH_MODE_CRC;
        send_one(&write, OSD_OP_WRITE);
        answer(&g_osds[0], 0, 0);
        RUN_UNTIL(write.done);
        assert_false(osd_queues_are_refused());
    }
}

TEST(a_write_is_seen_through_when_its_pool_gets_a_tier)
{
    struct trial write, next;

    send_one(&write, OSD_OP_WRITE);
    next_map()->pool.obstacle = "a tier";
    assert_int_equal(submit(&next, OSD_OP_WRITE, 512), REASON_POOL_EXCLUDED);
    hang_up(&g_osds[0]);
    RUN_UNTIL(g_osds[0].requests == 2);
    assert_false(write.done);
    answer(&g_osds[0], 0, 0);
    RUN_UNTIL(write.done);
}

TEST(a_stuck_request_makes_another_osd_send_its_maps)
{
    size_t before = g_fake_map_bytes;
    struct trial read;

    send_one(&read, OSD_OP_READ);
    RUN_UNTIL(g_osds[1].requests == 1);
    fake_osd_put_message(&g_osds[1].fake, MESSAGE_OSD_MAP, 0, (struct iovec){g_bytes, 50000}, (struct iovec){0});
    say(&g_osds[1]);
    RUN_UNTIL(g_fake_map_bytes == before + 50000);
    hang_up(&g_osds[0]);
    RUN_UNTIL(read.done);
}

TEST(a_recall_takes_back_only_what_no_socket_has_had)
{
    static struct trial writes[64];

    send_one(&writes[0], OSD_OP_WRITE);
    for (size_t i = 1; i < SPDK_COUNTOF(writes); i++)
        assert_int_equal(submit(&writes[i], OSD_OP_WRITE, sizeof(g_bytes)), REASON_NONE);
    osd_queue_flush(g_queue);
    osd_recall(g_sender, &OBJECTS);
    osd_queue_flush(g_queue);
    unsigned kept = 0;
    while (!writes[kept].done)
        kept++;
    assert_uint_in_range(kept, 2, 32);
    for (size_t i = kept; i < SPDK_COUNTOF(writes); i++)
        assert_true(writes[i].done && writes[i].request.unanswered == REASON_WITHDRAWN);
    RUN_UNTIL(g_osds[0].requests == kept);
    next_map()->pool.pgs = NULL;
    RUN_UNTIL(writes[0].done);
    assert_int_equal(g_osds[0].requests, kept);
}

static int count_descriptors(int limit)
{
    int count = 0;

    for (int fd = 0; fd < limit; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

TEST(sixteen_reactors_and_a_thousand_osds_stay_within_their_descriptors)
{
    enum {
        REACTORS = 16,
        MANY = 1000,
        DESCRIPTORS = 10240
    };
    static struct ceph_pg_route pgs[MANY];
    static struct ceph_osd osds[MANY];
    struct osd_queue *queues[REACTORS];
    struct osd_sender *senders[REACTORS];
    int silent;
    struct ceph_address address = listen_on_loopback(&silent, 1);

    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTORS, DESCRIPTORS}), 0);
    for (int osd = 0; osd < MANY; osd++) {
        pgs[osd].primary = osd;
        osds[osd].address = address;
    }
    g_fake_map =
        &(struct ceph_map){1, 1, MANY, &(struct ceph_pool){.id = 1, .pg_count = MANY, .pgs = FAKE_PG_TABLE(pgs)}, osds};
    int before = count_descriptors(DESCRIPTORS);
    for (int reactor = 0; reactor < REACTORS; reactor++) {
        queues[reactor] = osd_queue_create(ignore_wake);
        senders[reactor] = osd_sender_get(queues[reactor], NULL, &address);
    }
    for (int i = 0; i < REACTORS * MANY; i++)
        assert_int_equal(osd_submit(senders[i % REACTORS], &(struct osd_request){{&OBJECTS, i / REACTORS}}),
                         REASON_NOT_CONNECTED);
    assert_int_equal(count_descriptors(DESCRIPTORS) - before, 2240 + 2 * REACTORS);
    for (int reactor = 0; reactor < REACTORS; reactor++) {
        osd_sender_put(senders[reactor]);
        osd_queue_destroy(queues[reactor]);
    }
    assert_int_equal(count_descriptors(DESCRIPTORS), before);
    close(silent);
}

#define WITH_OSDS(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_OSDS(a_short_read_is_filled_with_zeros),
        WITH_OSDS(a_whole_read_comes_with_its_crc_unless_the_mode_has_none),
        WITH_OSDS(a_large_write_waits_for_the_kernel_to_give_its_data_back_until_that_has_copied_one),
        WITH_OSDS(a_resent_write_waits_for_the_data_that_its_old_connection_borrowed),
        WITH_OSDS(a_lost_write_is_resent_with_its_id_in_whatever_mode_and_a_lost_read_is_given_back),
        WITH_OSDS(a_write_follows_its_pg_but_not_into_a_full_pool),
        WITH_OSDS(a_write_names_its_shard_and_follows_it_within_one_osd),
        WITH_OSDS(a_write_to_a_pool_that_fills_is_called_off_and_never_passes_for_done),
        WITH_OSDS(a_write_that_cannot_be_resent_is_given_back_only_when_its_copy_is_void),
        WITH_OSDS(an_osd_that_requires_a_feature_that_we_lack_is_left_to_librbd),
        WITH_OSDS(a_write_is_seen_through_when_its_pool_gets_a_tier),
        WITH_OSDS(a_stuck_request_makes_another_osd_send_its_maps),
        WITH_OSDS(a_recall_takes_back_only_what_no_socket_has_had),
        cmocka_unit_test(sixteen_reactors_and_a_thousand_osds_stay_within_their_descriptors),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
