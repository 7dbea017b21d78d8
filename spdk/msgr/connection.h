/*
 * One TCP connection to one OSD, which carries messages. It decides nothing: its owner supplies what is sent, says
 * where replies go, and closes it when it fails. One thread uses it.
 *
 * SPDK's sockets are not used, since they connect by blocking or polling, and copy what they receive.
 */
#pragma once

#include "spdk/fd_group.h"

#include "msgr/handshake.h"
#include "msgr/loans.h"
#include "util/reason.h"

#define MSGR_SCRATCH_BYTES (128 * 1024)

/* The fields of Ceph's ceph_msg_header2 that vary. */
struct msgr_header {
    uint64_t tid;
    uint16_t type, version, oldest_reader;
};

struct msgr_message {
    struct msgr_header header;
    struct iovec front;       /* copied at once */
    struct span data;         /* must last until the message has been sent, or the connection closed */
    const uint32_t *data_crc; /* if it is known already */
    bool may_lend;            /* the owner also keeps the data for as long as msgr_take_loans() says */
};

struct msgr_connection;

/* Those that return a reason end the connection with it. */
struct msgr_owner {
    /* Gives the message with this sequence number, if there is one. Its front may be put in `room`. */
    bool (*next)(struct msgr_connection *connection, uint64_t sequence, struct msgr_message *message, uint8_t *room);
    /* A message begins. Sets the sinks of the segments that are wanted; the start of the front is kept anyway. */
    enum reason (*begin)(struct msgr_connection *connection, const struct msgr_header *header,
                         const uint32_t lengths[SEGMENT_COUNT], struct span sinks[SEGMENT_COUNT]);
    /* It has arrived intact. */
    enum reason (*end)(struct msgr_connection *connection, const struct msgr_header *header, struct reader front);
    /* How much data the next message will probably bring. */
    size_t (*expected_data)(struct msgr_connection *connection);
    /* The socket has these epoll events. It is up to the owner when to call msgr_receive() and msgr_send(). */
    void (*stirred)(struct msgr_connection *connection, uint32_t events);
};

/* What the connections of one thread share. Starts zeroed but for the group. */
struct msgr_workspace {
    struct spdk_fd_group *sockets;
    struct batch *spare_batch;
    uint8_t scratch[MSGR_SCRATCH_BYTES];
};

/* Starts zeroed but for the first three fields. */
struct msgr_connection {
    struct msgr_workspace *workspace;
    const struct msgr_identity *identity;
    const struct msgr_owner *owner;

    enum {
        CONNECTION_CLOSED,
        CONNECTION_GREETING,
        CONNECTION_READY
    } state;
    int fd;
    bool watched, awaiting_room;
    int wake_bytes; /* SO_RCVLOWAT, or 0 for its default */
    struct ceph_address address;
    struct handshake *handshake;
    uint64_t sealed_sequence;
    uint64_t sent_sequence; /* the socket has had all of this message. No later one can reach the OSD whole */
    struct batch *batch;    /* sealed, and not yet taken by the socket */
    struct loans *loans;    /* NULL if it cannot send without a copy */
    struct msgr_header arriving;
    struct frame_stream stream;
};

/* When one of these returns a reason, the connection has to be closed. */
enum reason msgr_open(struct msgr_connection *connection, const struct ceph_address *address);
enum reason msgr_send(struct msgr_connection *connection);
enum reason msgr_receive(struct msgr_connection *connection);

/* A reference for the caller if the kernel may still read the data of this message, or else NULL. */
struct loans *msgr_take_loans(struct msgr_connection *connection, uint64_t sequence);

/* Discards whatever the socket still holds. */
void msgr_close(struct msgr_connection *connection);

void msgr_workspace_destroy(struct msgr_workspace *workspace);
