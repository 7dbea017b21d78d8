/*
 * usage: decoder_fuzz SEED ROUNDS
 *
 * Plays an OSD to a real connection, over a socket pair, in pieces of random sizes. A round is clean, or has its
 * messages mangled before their CRCs are computed, or has bits flipped after that. Build it with sanitizers.
 */
#include "direct/connection.h"

#include "spdk/stdinc.h"
#include "spdk/util.h"

#include <sys/epoll.h>

#define REQUESTS 6
#define MAX_IOVS 5
#define MAX_DATA_BYTES 70000
#define MAX_SEGMENT_BYTES 1024

#define CHECK(condition)                                                                                               \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            fprintf(stderr, "line %d fails with seed %lu: %s\n", __LINE__, g_seed, #condition);                        \
            abort();                                                                                                   \
        }                                                                                                              \
    } while (0)

static unsigned long g_seed, g_answers, g_rejections;
static enum {
    CLEAN,
    MANGLED,
    FLIPPED
} g_mode;
static uint8_t g_noise[2 * MAX_DATA_BYTES], g_stream[2 * REQUESTS * (MAX_DATA_BYTES + 4 * MAX_SEGMENT_BYTES)], *g_end;
static struct osd_workspace g_workspace;

struct trial {
    struct osd_request request;
    struct iovec iovs[MAX_IOVS];
    const uint8_t *data;
    uint32_t returned;
    int result;
};

static uint32_t below(uint32_t limit)
{
    return random() % limit;
}

static uint32_t mangle(uint8_t *bytes, uint32_t length)
{
    static const uint32_t EDGES[] = {0, 1, 38, 511, 512, 513, 0x06bca1b0, 0x7fffffff, 0x80000000, UINT32_MAX};

    if (g_mode != MANGLED || below(10))
        return length;
    for (int edits = below(4); edits > 0 && length >= 4; edits--) {
        if (below(2))
            bytes[below(length)] = random();
        else
            memcpy(bytes + below(length - 3), &EDGES[below(SPDK_COUNTOF(EDGES))], 4);
    }
    return below(3) ? length : below(below(2) ? length + 1 : MAX_SEGMENT_BYTES);
}

static void put_frame(uint8_t tag, uint8_t *first, uint32_t first_length, uint8_t *front, uint32_t front_length,
                      const uint8_t *data, uint32_t data_length)
{
    uint32_t lengths[] = {mangle(first, first_length), front ? mangle(front, front_length) : 0, 0, data_length};
    uint8_t *preamble = g_end, *crc_at = preamble + FRAME_PREAMBLE_BYTES - FRAME_CRC_BYTES;

    memcpy(g_end + FRAME_PREAMBLE_BYTES, first, lengths[SEGMENT_FIRST]);
    g_end += frame_seal(g_end, tag, lengths);
    mangle(preamble, crc_at - preamble);
    put_u32(&crc_at, frame_crc(0, preamble, FRAME_PREAMBLE_BYTES - FRAME_CRC_BYTES));
    if (!front)
        return;
    put_bytes(&g_end, front, lengths[SEGMENT_FRONT]);
    put_bytes(&g_end, data, data_length);
    frame_put_epilogue(&g_end, frame_crc(FRAME_CRC_SEED, front, lengths[SEGMENT_FRONT]),
                       frame_crc(FRAME_CRC_SEED, data, data_length));
}

static void put_control(uint8_t tag, const char *bytes, uint32_t length)
{
    uint8_t payload[MAX_SEGMENT_BYTES] = {0};

    memcpy(payload, bytes, length);
    put_frame(tag, payload, length + CEPH_SIGNATURE_BYTES, NULL, 0, NULL, 0);
}

static void put_greeting(void)
{
    put_bytes(&g_end, "ceph v2\n\x10\0\3\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0", 26);
    mangle(g_end - 26, 26);
    put_control(TAG_HELLO, "\4", 1);
    for (int challenges = g_mode == MANGLED && !below(20) ? below(40) : 1; challenges > 0; challenges--)
        put_control(TAG_AUTH_REPLY_MORE, "\x20\0\0\0", 4);
    if (g_mode == MANGLED && !below(50))
        put_control(TAG_AUTH_BAD_METHOD, "\2\0\0\0\xa1\xff\xff\xff", 8);
    put_control(TAG_AUTH_DONE, "globalid\1\0\0\0\x20\0\0\0", 16);
    put_control(TAG_AUTH_SIGNATURE, "", 0);
    put_control(TAG_SERVER_IDENT, "", 0);
}

static void put_message(uint16_t type, uint64_t tid, uint8_t *front, uint32_t front_length, const uint8_t *data,
                        uint32_t data_length)
{
    uint8_t header[MAX_SEGMENT_BYTES] = {0}, *at = header + 8;

    put_u64(&at, tid);
    put_u16(&at, type);
    put_frame(TAG_MESSAGE, header, 41, front, front_length, data, data_length);
}

static void put_reply(struct trial *trial)
{
    uint8_t front[MAX_SEGMENT_BYTES] = {0}, *at = front;
    uint32_t ops = trial->request.op.snaps ? 2 : 1;

    put_blob(&at, "rbd_data.0123456789ab.0000000000000000", 38);
    put_zeros(&at, 17);
    put_u64(&at, 4); /* on disk */
    put_u32(&at, trial->result);
    put_zeros(&at, 12 + 4);
    put_u32(&at, ops);
    put_zeros(&at, ops * 38 + 4 + ops * 4 + 12 + 8 + 1 + 24);
    uint32_t length = g_mode == MANGLED && !below(10) ? below(MAX_DATA_BYTES) : trial->returned;
    put_message(MESSAGE_OSD_OP_REPLY, trial->request.envelope.tid, front, at - front, trial->data, length);
    if (!below(4)) {
        uint8_t other[MAX_SEGMENT_BYTES] = {1, 1, 18, [28] = 1}; /* a backoff that begins */

        put_message(below(2) ? MESSAGE_OSD_BACKOFF : 41, 0, other, 29 + below(900), g_noise, below(2) * below(9000));
    }
}

/* Each buffer is an allocation of its own, so that the sanitizer sees any overrun. */
static void prepare_trial(struct trial *trial, uint64_t tid)
{
    static const struct object_set OBJECTS = {1, 2, 8, "ns", "rbd_data"};
    static const struct snap_context NO_SNAPSHOTS;
    bool write = !below(3);
    size_t length = 0, offset;

    *trial = (struct trial){.data = g_noise + below(MAX_DATA_BYTES), .result = below(6) ? 0 : -ENOENT};
    for (int i = 0; i < MAX_IOVS; i++) {
        size_t size = 1 + below(below(8) ? 300 : MAX_DATA_BYTES / MAX_IOVS);

        trial->iovs[i] = (struct iovec){memset(malloc(size), 0xee, size), size};
        length += size;
    }
    offset = below(2) * below(length);
    length -= offset;
    trial->returned = write || trial->result ? 0 : below(3) ? length : below(length);
    trial->request.op = (struct osd_op){&OBJECTS, tid, 0, {trial->iovs, offset, length}, write ? &NO_SNAPSHOTS : NULL};
    trial->request.envelope.tid = tid * below(2) * REQUEST_BUCKETS + tid;
}

static void check_answer(const struct trial *trial)
{
    struct span data = trial->request.op.data;

    CHECK(trial->request.result == trial->result);
    for (uint32_t done = 0; data.length && !trial->request.op.snaps && !trial->result;) {
        struct iovec piece = span_take(&data, SIZE_MAX);

        for (size_t i = 0; i < piece.iov_len; i++, done++)
            CHECK(((uint8_t *)piece.iov_base)[i] == (done < trial->returned ? trial->data[done] : 0));
    }
}

static void discard_input(int fd)
{
    while (recv(fd, g_workspace.scratch, SCRATCH_BYTES, 0) > 0)
        continue;
}

/* Returns false once the connection has had enough. */
static bool feed(struct osd_connection *connection, int fd)
{
    if (g_mode == FLIPPED && below(2))
        g_stream[below(g_end - g_stream)] ^= 1 << below(8);
    for (uint8_t *at = g_stream; at < g_end;) {
        size_t wanted = 1 + below(below(3) ? 200 : 60000);
        ssize_t sent = send(fd, at, spdk_min(wanted, (size_t)(g_end - at)), 0);

        CHECK(sent > 0);
        at += sent;
        for (int unread = 1; unread; ioctl(connection->fd, FIONREAD, &unread)) {
            if (!osd_connection_receive(connection))
                return false;
        }
        discard_input(fd);
    }
    g_end = g_stream;
    return true;
}

static bool converse(struct osd_connection *connection, int fd, struct trial *trials)
{
    g_end = g_stream;
    put_greeting();
    if (!feed(connection, fd) || connection->state != CONNECTION_READY)
        return false;
    for (int i = 0; i < REQUESTS; i++)
        osd_connection_enqueue(connection, &trials[i].request);
    while (!TAILQ_EMPTY(&connection->unsent)) {
        CHECK(osd_connection_send(connection));
        discard_input(fd);
    }
    for (int i = 0, first = below(REQUESTS); i < REQUESTS; i++)
        put_reply(&trials[(first + i * (REQUESTS - 1)) % REQUESTS]);
    return feed(connection, fd);
}

static void play_connection(void)
{
    static const struct osd_identity IDENTITY;
    struct osd_request_list orphans = TAILQ_HEAD_INITIALIZER(orphans);
    struct osd_connection *connection = malloc(sizeof(*connection));
    struct trial trials[REQUESTS];
    struct osd_request *request;
    int pair[2], answers = 0;

    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) == 0);
    CHECK(epoll_ctl(g_workspace.epoll_fd, EPOLL_CTL_ADD, pair[0], &(struct epoll_event){0}) == 0);
    *connection = (struct osd_connection){&g_workspace, &IDENTITY, CONNECTION_GREETING, .fd = pair[0],
                                          .handshake = handshake_start(&IDENTITY, &IDENTITY.address)};
    TAILQ_INIT(&connection->sent);
    TAILQ_INIT(&connection->unsent);
    TAILQ_INIT(&g_workspace.answered);
    for (int i = 0; i < REQUESTS; i++)
        prepare_trial(&trials[i], i + 1);
    bool survived = converse(connection, pair[1], trials);
    TAILQ_FOREACH (request, &g_workspace.answered, link) {
        answers++;
        if (g_mode != MANGLED)
            check_answer(SPDK_CONTAINEROF(request, struct trial, request));
    }
    CHECK(g_mode != CLEAN || (survived && answers == REQUESTS));
    g_answers += answers;
    g_rejections += !survived;
    osd_connection_close(connection, &orphans);
    free(connection);
    close(pair[1]);
    for (int i = 0; i < REQUESTS * MAX_IOVS; i++)
        free(trials[i / MAX_IOVS].iovs[i % MAX_IOVS].iov_base);
}

static void play_snap_context(void)
{
    uint8_t answer[MAX_SEGMENT_BYTES] = {7, [8] = 2, [12] = 7, [20] = 4};
    uint32_t length = mangle(answer, 28);
    uint8_t *exact = memcpy(malloc(length + !length), answer, length);
    struct snap_context *context = osd_decode_snap_context((struct reader){exact, length});

    CHECK(g_mode == MANGLED || (context->sequence == 7 && context->count == 2 && context->ids[1] == 4));
    free(context);
    free(exact);
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s SEED ROUNDS\n", argv[0]);
        return 2;
    }
    unsigned long first = strtoul(argv[1], NULL, 0), rounds = strtoul(argv[2], NULL, 0);
    for (size_t i = 0; i < sizeof(g_noise); i++)
        g_noise[i] = random();
    g_workspace.epoll_fd = epoll_create1(0);
    for (g_seed = first; g_seed < first + rounds; g_seed++) {
        srandom(g_seed);
        g_mode = below(2) ? MANGLED : below(3) ? FLIPPED : CLEAN;
        play_connection();
        play_snap_context();
    }
    printf("{\"rounds\": %lu, \"answers\": %lu, \"rejections\": %lu}\n", rounds, g_answers, g_rejections);
    return 0;
}
