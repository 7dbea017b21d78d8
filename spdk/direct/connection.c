#include "direct/connection.h"

#include "spdk/stdinc.h"
#include "spdk/util.h"

#include <netinet/tcp.h>
#include <sys/epoll.h>

#define BATCH_REQUESTS 128
#define BATCH_IOVS 512
#define BATCH_BYTES (1024 * 1024)
/* From this size on, a system call per reply costs less than copying its data out of the scratch buffer. */
#define RECEIVE_IN_PLACE_BYTES (32 * 1024)
#define REPLY_HEAD_BYTES 512
#define WAKE_BYTES (256 * 1024)
#define RECEIVE_IOVS 64
#define RECEIVE_ROUNDS 4 /* then other connections get their turn */

static bool watch(struct osd_connection *connection, int operation, bool awaiting_room)
{
    struct epoll_event event = {.events = EPOLLIN | (awaiting_room ? EPOLLOUT : 0), .data.ptr = connection};

    connection->awaiting_room = awaiting_room;
    return epoll_ctl(connection->workspace->epoll_fd, operation, connection->fd, &event) == 0;
}

static bool await_room(struct osd_connection *connection, bool wanted)
{
    return connection->awaiting_room == wanted || watch(connection, EPOLL_CTL_MOD, wanted);
}

static bool configure_socket(int fd)
{
    static const int OPTIONS[][3] = {
        {IPPROTO_TCP, TCP_NODELAY, 1},
        /* Finds a peer that has lost the connection while we wait for its answer. */
        {SOL_SOCKET, SO_KEEPALIVE, 1},
        {IPPROTO_TCP, TCP_KEEPIDLE, 5},
        {IPPROTO_TCP, TCP_KEEPINTVL, 5},
    };

    for (size_t i = 0; i < SPDK_COUNTOF(OPTIONS); i++) {
        if (setsockopt(fd, OPTIONS[i][0], OPTIONS[i][1], &OPTIONS[i][2], sizeof(int)) != 0)
            return false;
    }
    /* The kernel must not go on delivering writes after a close, or after our death. */
    return setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger)) == 0;
}

bool osd_connection_open(struct osd_connection *connection, const struct ceph_address *address)
{
    *connection = (struct osd_connection){
        .workspace = connection->workspace,
        .identity = connection->identity,
        .state = CONNECTION_GREETING,
        .address = *address,
        .fd = socket(address->socket.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
        .handshake = handshake_start(connection->identity, address),
    };
    TAILQ_INIT(&connection->unsent);
    TAILQ_INIT(&connection->sent);
    return connection->fd >= 0 && connection->handshake && configure_socket(connection->fd) &&
           (connect(connection->fd, &address->socket.any, sizeof(address->socket)) == 0 || errno == EINPROGRESS) &&
           watch(connection, EPOLL_CTL_ADD, true);
}

void osd_connection_close(struct osd_connection *connection, struct osd_request_list *orphans)
{
    struct osd_request *request;

    if (connection->fd >= 0) {
        epoll_ctl(connection->workspace->epoll_fd, EPOLL_CTL_DEL, connection->fd, NULL);
        close(connection->fd);
    }
    handshake_free(connection->handshake);
    connection->handshake = NULL;
    connection->state = CONNECTION_CLOSED;
    TAILQ_FOREACH (request, &connection->sent, link)
        LIST_REMOVE(request, bucket_link);
    TAILQ_CONCAT(orphans, &connection->sent, link);
    TAILQ_CONCAT(orphans, &connection->unsent, link);
}

void osd_connection_enqueue(struct osd_connection *connection, struct osd_request *request)
{
    request->connection = connection;
    request->envelope.sequence = ++connection->sequence;
    TAILQ_INSERT_TAIL(&connection->unsent, request, link);
}

/* As many frames as one system call can take. What the socket does not accept is encoded again next time. */
struct batch {
    size_t skip, bytes;
    int iov_count, request_count;
    struct iovec iovs[BATCH_IOVS];
    size_t frame_bytes[BATCH_REQUESTS];
};

static void add_bytes(struct batch *batch, struct iovec piece)
{
    size_t skipped = spdk_min(batch->skip, piece.iov_len);

    batch->skip -= skipped;
    piece = (struct iovec){(uint8_t *)piece.iov_base + skipped, piece.iov_len - skipped};
    if (piece.iov_len == 0 || batch->iov_count == BATCH_IOVS)
        return;
    batch->bytes += piece.iov_len;
    struct iovec *last = batch->iov_count ? &batch->iovs[batch->iov_count - 1] : NULL;
    if (last && (uint8_t *)last->iov_base + last->iov_len == piece.iov_base)
        last->iov_len += piece.iov_len;
    else
        batch->iovs[batch->iov_count++] = piece;
}

static void fill_batch(struct osd_connection *connection, struct batch *batch)
{
    uint8_t *scratch = connection->workspace->scratch, *room = scratch;
    struct osd_request *request;
    struct osd_frame frame;

    batch->skip = connection->sent_of_first;
    batch->bytes = batch->iov_count = batch->request_count = 0;
    TAILQ_FOREACH (request, &connection->unsent, link) {
        struct span data = request->op.snaps ? request->op.data : (struct span){0};

        osd_encode_request(&frame, room, &connection->identity->caller, &request->op, &request->envelope);
        batch->frame_bytes[batch->request_count++] = frame.head_bytes + data.length + sizeof(frame.tail);
        add_bytes(batch, (struct iovec){room, frame.head_bytes});
        room += frame.head_bytes;
        while (data.length)
            add_bytes(batch, span_take(&data, SIZE_MAX));
        add_bytes(batch, (struct iovec){room, sizeof(frame.tail)});
        put_bytes(&room, frame.tail, sizeof(frame.tail));
        if (batch->request_count == BATCH_REQUESTS || batch->iov_count == BATCH_IOVS || batch->bytes >= BATCH_BYTES ||
            room + OSD_MAX_HEAD_BYTES + sizeof(frame.tail) > scratch + SCRATCH_BYTES)
            break;
    }
}

static void note_sent(struct osd_connection *connection, const struct batch *batch, size_t bytes)
{
    bytes += connection->sent_of_first;
    for (int i = 0; bytes > 0; i++) {
        struct osd_request *request = TAILQ_FIRST(&connection->unsent);

        request->exposed = true;
        if (bytes < batch->frame_bytes[i])
            break;
        bytes -= batch->frame_bytes[i];
        TAILQ_REMOVE(&connection->unsent, request, link);
        TAILQ_INSERT_TAIL(&connection->sent, request, link);
        LIST_INSERT_HEAD(&connection->workspace->awaited[request->envelope.tid % REQUEST_BUCKETS], request,
                         bucket_link);
    }
    connection->sent_of_first = bytes;
}

/* The number of bytes that the socket took, or -1. */
static ssize_t transmit(struct osd_connection *connection, struct iovec *iovs, int count)
{
    ssize_t sent = sendmsg(connection->fd, &(struct msghdr){.msg_iov = iovs, .msg_iovlen = count}, MSG_NOSIGNAL);

    return sent < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : sent;
}

static bool send_greeting(struct osd_connection *connection)
{
    struct iovec output = handshake_output(connection->handshake);
    ssize_t sent = output.iov_len ? transmit(connection, &output, 1) : 0;

    if (sent < 0)
        return false;
    handshake_sent(connection->handshake, sent);
    return await_room(connection, (size_t)sent < output.iov_len);
}

bool osd_connection_send(struct osd_connection *connection)
{
    struct batch batch;

    if (connection->state == CONNECTION_GREETING)
        return send_greeting(connection);
    while (!TAILQ_EMPTY(&connection->unsent)) {
        fill_batch(connection, &batch);
        ssize_t sent = transmit(connection, batch.iovs, batch.iov_count);
        if (sent < 0)
            return false;
        note_sent(connection, &batch, sent);
        if ((size_t)sent < batch.bytes)
            return await_room(connection, true);
    }
    return await_room(connection, false);
}

static void begin_message(struct osd_connection *connection)
{
    struct osd_header header;
    struct osd_request *request;

    if (connection->decoder.tag != TAG_MESSAGE || !osd_decode_header(frame_first(&connection->decoder), &header) ||
        header.type != MESSAGE_OSD_OP_REPLY)
        return;
    LIST_FOREACH (request, &connection->workspace->awaited[header.tid % REQUEST_BUCKETS], bucket_link) {
        if (request->envelope.tid == header.tid && request->connection == connection) {
            connection->receiving = request;
            if (!request->op.snaps)
                connection->decoder.sink = request->op.data;
            return;
        }
    }
}

static int conclude_read(struct frame_decoder *decoder, const struct osd_request *request)
{
    if (decoder->lengths[SEGMENT_DATA] > request->op.data.length)
        return -EPROTO;
    span_zero(decoder->sink); /* an object ends at its last written byte */
    return 0;
}

static bool end_reply(struct osd_connection *connection, struct osd_request *request)
{
    struct osd_reply reply;

    if (!osd_decode_reply(frame_front(&connection->decoder), &reply) || reply.attempt != request->envelope.attempt)
        return false;
    if (reply.redirected)
        request->result = -EAGAIN;
    else if (reply.result < 0)
        request->result = reply.result;
    else if (!request->op.snaps)
        request->result = conclude_read(&connection->decoder, request);
    else if (reply.committed)
        request->result = 0;
    else
        return false;
    LIST_REMOVE(request, bucket_link);
    TAILQ_REMOVE(&connection->sent, request, link);
    TAILQ_INSERT_TAIL(&connection->workspace->answered, request, link);
    return true;
}

static bool end_frame(struct osd_connection *connection)
{
    struct osd_request *request = connection->receiving;
    struct osd_header header;
    bool lifted;

    connection->receiving = NULL;
    if (request)
        return end_reply(connection, request);
    if (connection->decoder.tag != TAG_MESSAGE)
        return true;
    if (!osd_decode_header(frame_first(&connection->decoder), &header))
        return false;
    /*
     * During a backoff the OSD drops the requests for one PG or object. Starting afresh when it is lifted sends them
     * again, and clears the backoff from the OSD's memory as an acknowledgement would.
     */
    if (header.type == MESSAGE_OSD_BACKOFF)
        return osd_decode_backoff(frame_front(&connection->decoder), &lifted) && !lifted;
    return true; /* such as a map, which the session gets from the monitors */
}

static bool consume_greeting(struct osd_connection *connection, struct reader *input)
{
    enum handshake_status status = handshake_receive(connection->handshake, input);

    connection->refused = status == HANDSHAKE_REFUSED;
    if (status != HANDSHAKE_DONE)
        return status == HANDSHAKE_GOING && send_greeting(connection);
    handshake_free(connection->handshake);
    connection->handshake = NULL;
    connection->state = CONNECTION_READY;
    return true;
}

static bool consume(struct osd_connection *connection, struct reader *input)
{
    if (connection->state == CONNECTION_GREETING && !consume_greeting(connection, input))
        return false;
    while (input->left) {
        enum frame_event event = frame_decode(&connection->decoder, input);

        if (event == FRAME_BEGUN)
            begin_message(connection);
        else if (event == FRAME_CORRUPT || (event == FRAME_COMPLETE && !end_frame(connection)))
            return false;
    }
    return true;
}

/* The rest of the data that is arriving goes straight to its buffer, and what follows to the scratch buffer. */
static int plan_receive(struct osd_connection *connection, struct iovec *iovs, size_t *in_place, size_t *total)
{
    struct span window = frame_data_window(&connection->decoder);
    const struct osd_request *oldest = TAILQ_FIRST(&connection->sent);
    bool large = oldest && !oldest->op.snaps && oldest->op.data.length >= RECEIVE_IN_PLACE_BYTES;
    int count = 0;

    for (*in_place = 0; window.length && count < RECEIVE_IOVS - 1; count++) {
        iovs[count] = span_take(&window, SIZE_MAX);
        *in_place += iovs[count].iov_len;
    }
    iovs[count] = (struct iovec){connection->workspace->scratch, large ? REPLY_HEAD_BYTES : SCRATCH_BYTES};
    *total = *in_place + iovs[count].iov_len;
    return count + 1;
}

/* In the middle of a large reply, a wake-up for each packet costs both ends more than the packet does. */
static bool choose_wake_bytes(struct osd_connection *connection)
{
    size_t coming = frame_data_window(&connection->decoder).length;
    int bytes = coming >= RECEIVE_IN_PLACE_BYTES ? spdk_min(coming, WAKE_BYTES) : 0;

    if (bytes == connection->wake_bytes)
        return true;
    connection->wake_bytes = bytes;
    return setsockopt(connection->fd, SOL_SOCKET, SO_RCVLOWAT, &bytes, sizeof(bytes)) == 0;
}

bool osd_connection_receive(struct osd_connection *connection)
{
    struct iovec iovs[RECEIVE_IOVS];
    size_t in_place, total;

    for (int round = 0; round < RECEIVE_ROUNDS; round++) {
        struct msghdr message = {.msg_iov = iovs, .msg_iovlen = plan_receive(connection, iovs, &in_place, &total)};
        ssize_t received = recvmsg(connection->fd, &message, 0);

        if (received < 0 && (errno == EAGAIN || errno == EINTR))
            break;
        if (received <= 0)
            return false;
        in_place = spdk_min(in_place, (size_t)received);
        frame_data_received(&connection->decoder, in_place);
        if (!consume(connection, &(struct reader){connection->workspace->scratch, received - in_place}))
            return false;
        if ((size_t)received < total)
            break;
    }
    return choose_wake_bytes(connection);
}
