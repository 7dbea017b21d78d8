#include "msgr/connection.h"

#include "spdk/stdinc.h"
#include "spdk/util.h"

#include <netinet/tcp.h>
#include <sys/epoll.h>

#include "msgr/batch.h"
#include "msgr/secure.h"

#define HEADER_BYTES 41
#define CLIENT_PRIORITY 63
/* From this size on, a system call per reply costs less than copying its data out of the scratch buffer. */
#define RECEIVE_IN_PLACE_BYTES (32 * 1024)
#define REPLY_HEAD_BYTES 512
#define WAKE_BYTES (256 * 1024)
#define RECEIVE_IOVS 64
#define RECEIVE_ROUNDS 4 /* then other connections get their turn */

static int on_socket_event(void *context)
{
    struct msgr_connection *connection = context;
    struct epoll_event event;

    spdk_fd_group_get_epoll_event(&event);
    connection->owner->stirred(connection, event.events);
    return 0;
}

static enum reason await_room(struct msgr_connection *connection, bool wanted)
{
    if (connection->awaiting_room == wanted)
        return REASON_NONE;
    connection->awaiting_room = wanted;
    if (spdk_fd_group_event_modify(connection->workspace->sockets, connection->fd, EPOLLIN | (wanted ? EPOLLOUT : 0)))
        return REASON_SOCKET_ERROR;
    return REASON_NONE;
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

enum reason msgr_open(struct msgr_connection *connection, const struct ceph_address *address)
{
    assert(connection->state == CONNECTION_CLOSED);
    *connection = (struct msgr_connection){
        .workspace = connection->workspace,
        .identity = connection->identity,
        .owner = connection->owner,
        .state = CONNECTION_GREETING,
        .address = *address,
        .fd = socket(address->socket.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
    };
    if (connection->fd < 0)
        return REASON_NO_DESCRIPTOR;
    if (!(connection->handshake = handshake_start(connection->identity, address, &connection->stream)))
        return REASON_NO_TICKET;
    if (!configure_socket(connection->fd) ||
        (connect(connection->fd, &address->socket.any, sizeof(address->socket)) != 0 && errno != EINPROGRESS))
        return REASON_SOCKET_ERROR;
    connection->loans = loans_create(connection->fd);
    if (spdk_fd_group_add(connection->workspace->sockets, connection->fd, on_socket_event, connection, "osd") != 0)
        return REASON_SOCKET_ERROR;
    connection->watched = true;
    return await_room(connection, true);
}

struct loans *msgr_take_loans(struct msgr_connection *connection, uint64_t sequence)
{
    return connection->loans && loans_cover(connection->loans, sequence) ? loans_get(connection->loans) : NULL;
}

void msgr_close(struct msgr_connection *connection)
{
    assert(connection->state != CONNECTION_CLOSED);
    if (connection->watched)
        spdk_fd_group_remove(connection->workspace->sockets, connection->fd);
    if (connection->loans) {
        loans_call_in(connection->loans);
        loans_put(connection->loans);
    } else if (connection->fd >= 0) {
        close(connection->fd);
    }
    handshake_free(connection->handshake);
    batch_destroy(connection->batch);
    secure_end(&connection->stream);
    connection->handshake = NULL;
    connection->batch = NULL;
    connection->loans = NULL;
    connection->state = CONNECTION_CLOSED;
}

void msgr_workspace_destroy(struct msgr_workspace *workspace)
{
    batch_destroy(workspace->spare_batch);
    if (workspace->sockets)
        spdk_fd_group_destroy(workspace->sockets);
}

/* The number of bytes that the socket took, or -1. */
static ssize_t transmit(struct msgr_connection *connection, struct iovec *iovs, int count, int flags)
{
    ssize_t sent =
        sendmsg(connection->fd, &(struct msghdr){.msg_iov = iovs, .msg_iovlen = count}, MSG_NOSIGNAL | flags);

    return sent < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : sent;
}

static bool is_lending(const struct msgr_connection *connection)
{
    return connection->loans && loans_are_welcome(connection->loans);
}

static ssize_t transmit_run(struct msgr_connection *connection, const struct batch_run *run)
{
    int flags = run->more ? MSG_MORE : 0;

    if (run->lent && is_lending(connection)) {
        ssize_t sent = transmit(connection, run->iovs, run->count, flags | MSG_ZEROCOPY);

        if (sent > 0)
            loans_note(connection->loans, connection->sent_sequence + 1);
        /* ENOBUFS says that we may lock no more memory. */
        if (sent >= 0 || errno != ENOBUFS)
            return sent;
    }
    return transmit(connection, run->iovs, run->count, flags);
}

static enum reason send_greeting(struct msgr_connection *connection)
{
    struct iovec output = handshake_output(connection->handshake);
    ssize_t sent = output.iov_len ? transmit(connection, &output, 1, 0) : 0;

    if (sent < 0)
        return REASON_SOCKET_ERROR;
    handshake_sent(connection->handshake, sent);
    return await_room(connection, (size_t)sent < output.iov_len);
}

/* Ceph's ceph_msg_header2, in src/include/msgr.h. */
static void put_header(uint8_t *at, uint64_t sequence, const struct msgr_header *header)
{
    put_u64(&at, sequence);
    put_u64(&at, header->tid);
    put_u16(&at, header->type);
    put_u16(&at, CLIENT_PRIORITY);
    put_u16(&at, header->version);
    put_zeros(&at, 4 + 2 + 8 + 1); /* data padding and offset, acknowledged sequence, flags */
    put_u16(&at, header->oldest_reader);
    put_u16(&at, 0);
}

static bool get_header(struct reader first, struct msgr_header *header)
{
    if (first.left < HEADER_BYTES)
        return false;
    get_u64(&first); /* sequence */
    header->tid = get_u64(&first);
    header->type = get_u16(&first);
    get_u16(&first); /* priority */
    header->version = get_u16(&first);
    return true;
}

static bool fill_batch(struct msgr_connection *connection)
{
    struct msgr_message message;
    uint8_t header[HEADER_BYTES];

    while (batch_has_room(connection->batch) && connection->owner->next(connection, connection->sealed_sequence + 1,
                                                                        &message, connection->workspace->scratch)) {
        struct frame frame = {TAG_MESSAGE, {header, HEADER_BYTES}, message.front, message.data, message.data_crc};

        put_header(header, ++connection->sealed_sequence, &message.header);
        if (!batch_add(connection->batch, &connection->stream, &frame, message.may_lend && is_lending(connection)))
            return false;
    }
    return true;
}

/* A connection keeps a batch only while its socket is full. */
static bool borrow_batch(struct msgr_connection *connection)
{
    struct msgr_workspace *workspace = connection->workspace;

    if (!connection->batch) {
        connection->batch = workspace->spare_batch ?: batch_create();
        workspace->spare_batch = NULL;
    }
    return connection->batch;
}

static void return_batch(struct msgr_connection *connection)
{
    batch_destroy(connection->workspace->spare_batch);
    connection->workspace->spare_batch = connection->batch;
    connection->batch = NULL;
}

enum reason msgr_send(struct msgr_connection *connection)
{
    if (connection->state == CONNECTION_GREETING)
        return send_greeting(connection);
    if (!borrow_batch(connection))
        return REASON_NO_BUFFER;
    for (;;) {
        if (connection->sent_sequence == connection->sealed_sequence && !fill_batch(connection))
            return REASON_NO_BUFFER;
        struct batch_run run = batch_next_run(connection->batch);
        if (run.count == 0)
            break;
        ssize_t sent = transmit_run(connection, &run);
        if (sent < 0)
            return REASON_SOCKET_ERROR;
        connection->sent_sequence += batch_advance(connection->batch, sent);
        if ((size_t)sent < run.bytes)
            return await_room(connection, true);
    }
    return_batch(connection);
    return await_room(connection, false);
}

static enum reason consume_greeting(struct msgr_connection *connection, struct reader *input)
{
    switch (handshake_receive(connection->handshake, input)) {
    case HANDSHAKE_GOING:
        return send_greeting(connection);
    case HANDSHAKE_REFUSED:
        return REASON_HANDSHAKE_REFUSED;
    case HANDSHAKE_FAILED:
        return REASON_HANDSHAKE_FAILED;
    case HANDSHAKE_DONE:
        break;
    }
    handshake_free(connection->handshake);
    connection->handshake = NULL;
    connection->state = CONNECTION_READY;
    return REASON_NONE;
}

static enum reason on_frame_event(struct msgr_connection *connection, enum frame_event event)
{
    struct frame_stream *stream = &connection->stream;

    if (event == FRAME_CORRUPT)
        return REASON_CORRUPT_FRAME;
    /* A message of one segment has no front, so it is none that we have a use for. */
    if (event == FRAME_INCOMPLETE || stream->decoder.tag != TAG_MESSAGE || stream->decoder.segment_count == 1)
        return REASON_NONE;
    if (event == FRAME_COMPLETE)
        return connection->owner->end(connection, &connection->arriving, frame_front(stream));
    if (!get_header(frame_first(stream), &connection->arriving))
        return REASON_BAD_MESSAGE;
    return connection->owner->begin(connection, &connection->arriving, stream->decoder.lengths, stream->decoder.sinks);
}

static enum reason consume(struct msgr_connection *connection, struct reader *input)
{
    enum reason trouble = REASON_NONE;

    if (connection->state == CONNECTION_GREETING)
        trouble = consume_greeting(connection, input);
    while (!trouble && input->left)
        trouble = on_frame_event(connection, frame_decode(&connection->stream, input));
    return trouble;
}

/* The rest of the data that is arriving goes straight to its buffer, and what follows to the scratch buffer. */
static int plan_receive(struct msgr_connection *connection, struct iovec *iovs, size_t *in_place, size_t *total)
{
    struct span window = frame_data_window(&connection->stream);
    bool large = connection->owner->expected_data(connection) >= RECEIVE_IN_PLACE_BYTES;
    int count = 0;

    for (*in_place = 0; window.length && count < RECEIVE_IOVS - 1; count++) {
        iovs[count] = span_take(&window, SIZE_MAX);
        *in_place += iovs[count].iov_len;
    }
    iovs[count] = (struct iovec){connection->workspace->scratch, large ? REPLY_HEAD_BYTES : MSGR_SCRATCH_BYTES};
    *total = *in_place + iovs[count].iov_len;
    return count + 1;
}

/* In the middle of a large reply, a wake-up for each packet costs both ends more than the packet does. */
static enum reason choose_wake_bytes(struct msgr_connection *connection)
{
    size_t coming = frame_data_window(&connection->stream).length;
    int bytes = coming >= RECEIVE_IN_PLACE_BYTES ? spdk_min(coming, WAKE_BYTES) : 0;

    if (bytes == connection->wake_bytes)
        return REASON_NONE;
    connection->wake_bytes = bytes;
    if (setsockopt(connection->fd, SOL_SOCKET, SO_RCVLOWAT, &bytes, sizeof(bytes)) != 0)
        return REASON_SOCKET_ERROR;
    return REASON_NONE;
}

enum reason msgr_receive(struct msgr_connection *connection)
{
    struct iovec iovs[RECEIVE_IOVS];
    size_t in_place, total;

    if (connection->loans)
        loans_collect(connection->loans);
    for (int round = 0; round < RECEIVE_ROUNDS; round++) {
        struct msghdr message = {.msg_iov = iovs, .msg_iovlen = plan_receive(connection, iovs, &in_place, &total)};
        ssize_t received = recvmsg(connection->fd, &message, 0);

        if (received < 0 && (errno == EAGAIN || errno == EINTR))
            break;
        if (received <= 0)
            return REASON_SOCKET_ERROR;
        in_place = spdk_min(in_place, (size_t)received);
        frame_data_received(&connection->stream, in_place);
        enum reason trouble =
            consume(connection, &(struct reader){connection->workspace->scratch, received - in_place});
        if (trouble)
            return trouble;
        if ((size_t)received < total)
            break;
    }
    return choose_wake_bytes(connection);
}
