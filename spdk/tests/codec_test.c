/* Frames from a stand-in OSD to our decoder, in both modes. That real OSDs agree is for the lab's tests. */
#include "msgr/batch.h"
#include "msgr/crc.h"
#include "msgr/secure.h"
#include "tests/fake_osd.h"
#include "tests/fake_session.h"
#include "tests/test.h"

static struct fake_osd g_osd;
static struct frame_stream g_ours;
static uint8_t g_noise[300000], g_sink[sizeof(g_noise)];

static void connect_streams(bool secure)
{
    fake_osd_reset(&g_osd);
    secure_end(&g_ours);
    g_ours = (struct frame_stream){&CRC_CODEC};
    if (secure) {
        fake_osd_enter_secure_mode(&g_osd);
        assert_true(secure_start(&g_ours, FAKE_SECRET));
    }
}

/* Feeds `input` in pieces of any size, some of them received in place, up to the end of a frame. */
static enum frame_event receive(struct reader *input)
{
    static const struct iovec SINK = {g_sink, sizeof(g_sink)};

    while (input->left) {
        struct span window = frame_data_window(&g_ours);
        size_t wanted = 1 + below(below(3) ? 70 : 70000), length = spdk_min(wanted, input->left);

        if (window.length && below(2)) {
            struct iovec piece = span_take(&window, length);

            memcpy(piece.iov_base, get_bytes(input, piece.iov_len), piece.iov_len);
            frame_data_received(&g_ours, piece.iov_len);
            continue;
        }
        struct reader piece = {input->next, length};
        enum frame_event event = frame_decode(&g_ours, &piece);
        get_bytes(input, length - piece.left);
        if (event == FRAME_BEGUN)
            g_ours.decoder.sinks[SEGMENT_DATA] = (struct span){&SINK, 0, SINK.iov_len};
        else if (event != FRAME_INCOMPLETE)
            return event;
    }
    return FRAME_INCOMPLETE;
}

static struct frame any_frame(struct iovec data[2], size_t most_data)
{
    static const size_t FIRST_LENGTHS[] = {1, 41, 47, 48, 49, 64, 65, FRAME_MAX_FIRST_BYTES};

    data[0] = (struct iovec){g_noise, below(3) ? below(most_data / 2) : 0};
    data[1] = (struct iovec){g_noise + data[0].iov_len, data[0].iov_len ? below(most_data / 2) : 0};
    return (struct frame){TAG_MESSAGE,
                          {g_noise + 1, FIRST_LENGTHS[below(SPDK_COUNTOF(FIRST_LENGTHS))]},
                          {g_noise + 2, below(3) ? below(600) : 0},
                          {data, 0, data[0].iov_len + data[1].iov_len}};
}

static void assert_arrives(struct reader *input, const struct frame *frame)
{
    assert_int_equal(receive(input), FRAME_COMPLETE);
    struct reader first = frame_first(&g_ours), front = frame_front(&g_ours);
    assert_int_equal(first.left, frame->first.iov_len);
    assert_memory_equal(first.next, frame->first.iov_base, first.left);
    assert_int_equal(front.left, spdk_min(frame->front.iov_len, FRAME_KEPT_FRONT_BYTES));
    assert_memory_equal(front.next, frame->front.iov_base, front.left);
    assert_int_equal(g_ours.decoder.lengths[SEGMENT_DATA], frame->data.length);
    assert_true(memcmp(g_sink, g_noise, frame->data.length) == 0);
    memset(g_sink, 0, frame->data.length);
}

/* Through a batch, which a socket empties in pieces of any size. */
TEST(frames_arrive_whole_however_they_are_cut)
{
    static struct iovec data[200][2];
    static struct frame frames[200];

    for (unsigned seed = 0; seed < 300; seed++) {
        struct batch *batch = batch_create();
        unsigned count = 0, finished = 0;

        srandom(seed);
        connect_streams(seed % 2);
        for (; batch_has_room(batch); count++) {
            frames[count] = any_frame(data[count], below(20) ? 5000 : sizeof(g_noise));
            assert_true(batch_add(batch, &g_osd.stream, &frames[count], seed % 3));
        }
        for (struct batch_run run; (run = batch_next_run(batch)).count;) {
            const struct iovec *iov = run.iovs;
            size_t length = spdk_min(iov->iov_len, 1 + (size_t)seed * 97);

            /* The batch's own room is reused at once, so it must never be lent. */
            for (int i = 0; run.lent && i < run.count; i++)
                assert_true((uintptr_t)iov[i].iov_base - (uintptr_t)g_noise < sizeof(g_noise));
            memcpy(g_osd.output + g_osd.length, iov->iov_base, length);
            g_osd.length += length;
            finished += batch_advance(batch, length);
        }
        assert_int_equal(finished, count);
        struct reader input = {g_osd.output, g_osd.length};
        for (unsigned i = 0; i < count; i++)
            assert_arrives(&input, &frames[i]);
        assert_int_equal(input.left, 0);
        batch_destroy(batch);
    }
}

TEST(a_changed_byte_is_never_accepted)
{
    for (unsigned seed = 0; seed < 40; seed++) {
        struct iovec data[2];

        srandom(seed);
        struct frame frame = any_frame(data, 200);
        /* Without data there is a CRC that nobody checks. The other is the spare half of the late status. */
        if (seed % 2 == 0 && frame.data.length == 0)
            continue;
        for (size_t at = 0, length = 1; at < length; at++) {
            connect_streams(seed % 2);
            fake_osd_put_frame(&g_osd, &frame);
            length = g_osd.length;
            g_osd.output[at] ^= 1 << below(seed % 2 || at != length - 13 ? 8 : 4);
            assert_int_equal(receive(&(struct reader){g_osd.output, length}), FRAME_CORRUPT);
        }
    }
}

TEST(a_secure_frame_shows_no_data_and_cannot_be_replayed)
{
    struct iovec data = {g_noise, 4096};

    connect_streams(true);
    fake_osd_put_frame(&g_osd, &(struct frame){TAG_MESSAGE, {g_noise, 41}, {g_noise, 100}, {&data, 0, data.iov_len}});
    assert_null(memmem(g_osd.output, g_osd.length, g_noise + 8, 16));
    assert_int_equal(receive(&(struct reader){g_osd.output, g_osd.length}), FRAME_COMPLETE);
    assert_int_equal(receive(&(struct reader){g_osd.output, g_osd.length}), FRAME_CORRUPT);
}

TEST(the_largest_call_fits_its_room)
{
    struct object_set objects = {1, OSD_MAX_NAMESPACE_BYTES, OSD_MAX_PREFIX_BYTES};
    struct snap_context *snaps = calloc(1, sizeof(*snaps) + OSD_MAX_SNAPSHOTS * sizeof(snaps->ids[0]));
    struct osd_call call = {&objects, 0, OSD_WRITES, OSD_MAX_OPS, .snaps = snaps};
    uint8_t *room = malloc(OSD_MAX_FRONT_BYTES);

    snaps->count = OSD_MAX_SNAPSHOTS;
    struct msgr_message message = osd_encode_call(room, &(struct msgr_identity){0}, &call, &(struct osd_envelope){0});
    assert_uint_in_range(message.front.iov_len, 8 * OSD_MAX_SNAPSHOTS, OSD_MAX_FRONT_BYTES);
    free(room);
    free(snaps);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(frames_arrive_whole_however_they_are_cut),
        cmocka_unit_test(a_changed_byte_is_never_accepted),
        cmocka_unit_test(a_secure_frame_shows_no_data_and_cannot_be_replayed),
        cmocka_unit_test(the_largest_call_fits_its_room),
    };

    for (size_t i = 0; i < sizeof(g_noise); i++)
        g_noise[i] = random();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
