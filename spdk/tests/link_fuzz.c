/*
 * A libFuzzer target for everything that decodes an OSD's bytes. The input is a script for a stand-in OSD, which talks
 * to a real link over a socket pair. The stand-in seals the frames, so that the fuzzer gets past the CRCs and the tags.
 */
#include "osd/link.h"

#include "spdk/stdinc.h"
#include "spdk/util.h"

#include "tests/fake_osd.h"

#define REQUESTS 4
#define PIECES 3
#define MAX_STEPS 64

enum step {
    STEP_BANNER,
    STEP_GREETING,
    STEP_SECURE,
    STEP_RAW,
    STEP_FRAME,
    STEP_MESSAGE,
    STEP_REPLY,
    STEP_PREAMBLE, /* any, with the right CRC */
    STEP_COUNT
};

struct trial {
    struct osd_request request;
    struct iovec iovs[PIECES];
};

static struct fake_osd g_osd;
static struct osd_workspace g_workspace;
static uint8_t g_data[UINT16_MAX];

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length);

static struct iovec take_some(struct reader *script)
{
    size_t wanted = get_u16(script) % 1024, length = spdk_min(wanted, script->left);

    return (struct iovec){(void *)get_bytes(script, length), length};
}

static void put_raw(struct iovec raw)
{
    uint8_t *at = g_osd.output + g_osd.length;

    put_bytes(&at, raw.iov_base, raw.iov_len);
    g_osd.length += raw.iov_len;
}

static void put_preamble(struct reader *script)
{
    uint8_t preamble[FRAME_PREAMBLE_BYTES], *at = preamble;

    while (at < preamble + FRAME_PREAMBLE_BYTES - FRAME_CRC_BYTES)
        put_u8(&at, get_u8(script));
    put_u32(&at, frame_crc(0, preamble, FRAME_PREAMBLE_BYTES - FRAME_CRC_BYTES));
    put_raw((struct iovec){preamble, sizeof(preamble)});
}

static void take_step(struct reader *script)
{
    enum step step = get_u8(script) % STEP_COUNT;
    uint8_t a = get_u8(script), b = get_u8(script);
    struct iovec data = {g_data, step >= STEP_FRAME ? get_u16(script) : 0};

    switch (step) {
    case STEP_BANNER:
        return fake_osd_put_banner(&g_osd);
    case STEP_GREETING:
        return fake_osd_put_greeting(&g_osd, a % 4);
    case STEP_SECURE:
        return fake_osd_enter_secure_mode(&g_osd);
    case STEP_RAW:
        return put_raw(take_some(script));
    case STEP_FRAME: {
        struct iovec first = take_some(script), front = take_some(script);

        return fake_osd_put_frame(&g_osd, &(struct frame){a, first, front, {&data, 0, data.iov_len}});
    }
    case STEP_MESSAGE:
        return fake_osd_put_message(&g_osd, a, b, take_some(script), data);
    case STEP_REPLY:
        return fake_osd_put_reply(&g_osd, a % 8, &(struct osd_reply){b & 1 ? -b : 0, b >> 7, !(b & 2), b & 4}, data);
    default:
        return put_preamble(script);
    }
}

/* Each buffer is an allocation of its own, so that the sanitizer sees any overrun. */
static void prepare_trial(struct trial *trial, uint64_t tid)
{
    static const struct object_set OBJECTS = {1, 2, 8, "ns", "rbd_data"};
    static const struct snap_context NO_SNAPSHOTS;
    size_t size = tid == REQUESTS ? 12000 : 170 * tid;

    for (int i = 0; i < PIECES; i++)
        trial->iovs[i] = (struct iovec){calloc(1, size), size};
    struct osd_call call = {&OBJECTS, tid, tid == 1 ? OSD_WRITES : OSD_READS, 1, .snaps = &NO_SNAPSHOTS};
    call.data = (struct span){trial->iovs, tid, PIECES * size - tid};
    trial->request = (struct osd_request){call, .envelope.tid = tid};
}

static void discard_input(int fd)
{
    static uint8_t ignored[65536];

    while (recv(fd, ignored, sizeof(ignored), 0) > 0)
        continue;
}

/* Returns false once the link has had enough. */
static bool feed(struct osd_link *link, int fd, size_t piece_bytes)
{
    for (size_t at = 0; at < g_osd.length;) {
        at += send(fd, g_osd.output + at, spdk_min(piece_bytes + at, g_osd.length - at), 0);
        for (int unread = 1; unread; ioctl(link->connection.fd, FIONREAD, &unread)) {
            if (msgr_receive(&link->connection))
                return false;
        }
        discard_input(fd);
    }
    g_osd.length = 0;
    return true;
}

static void converse(struct osd_link *link, int fd, struct trial *trials, struct reader *script)
{
    size_t piece_bytes = 1 + get_u8(script);
    bool asked = false;

    for (int step = 0; step < MAX_STEPS && script->left; step++) {
        take_step(script);
        if (!feed(link, fd, piece_bytes))
            return;
        if (!asked && link->connection.state == CONNECTION_READY) {
            asked = true;
            for (int i = 0; i < REQUESTS; i++)
                osd_link_enqueue(link, &trials[i].request);
            msgr_send(&link->connection);
        }
    }
}

static int ignore_event(void *unused)
{
    return 0;
}

static void play_connection(struct reader script)
{
    static const struct msgr_identity IDENTITY;
    struct osd_request_list ended = TAILQ_HEAD_INITIALIZER(ended);
    struct osd_link *link = malloc(sizeof(*link));
    struct trial trials[REQUESTS];
    struct osd_request *request;
    int pair[2], count = 0;

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) != 0 ||
        spdk_fd_group_add(g_workspace.msgr.sockets, pair[0], ignore_event, NULL, "fuzz") != 0)
        abort();
    fake_osd_reset(&g_osd);
    TAILQ_INIT(&g_workspace.answered);
    osd_link_init(link, &g_workspace, &IDENTITY);
    link->connection.state = CONNECTION_GREETING;
    link->connection.fd = pair[0];
    link->connection.watched = true;
    link->connection.handshake = handshake_start(&IDENTITY, &IDENTITY.address, &link->connection.stream);
    for (int i = 0; i < REQUESTS; i++)
        prepare_trial(&trials[i], i + 1);
    converse(link, pair[1], trials, &script);
    osd_link_close(link, &ended);
    TAILQ_CONCAT(&ended, &g_workspace.answered, entry);
    TAILQ_FOREACH (request, &ended, entry)
        count++;
    /* Every request comes back, and only once. */
    if (count != (trials[0].request.link ? REQUESTS : 0))
        abort();
    free(link);
    close(pair[1]);
    for (int i = 0; i < REQUESTS * PIECES; i++)
        free(trials[i / PIECES].iovs[i % PIECES].iov_base);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    if (!g_workspace.msgr.sockets)
        spdk_fd_group_create(&g_workspace.msgr.sockets);
    play_connection((struct reader){bytes, length});
    free(osd_decode_snap_context((struct reader){bytes, length}));
    return 0;
}
