/*
 * One TCP connection to one OSD, and the requests on it. It decides nothing: when it fails, its owner takes the
 * requests back. SPDK's sockets are not used, since they connect by blocking or polling, and copy what they receive.
 */
#pragma once

#include "spdk/queue.h"

#include "direct/handshake.h"

#define REQUEST_BUCKETS 4096
#define SCRATCH_BYTES (128 * 1024)

struct osd_request {
    struct osd_op op;
    /* 0: done. -ENOENT: there is no such object. Any other error: no copy of the request can still take effect. */
    void (*done)(struct osd_request *request, int result);

    struct osd_envelope envelope;
    struct osd_connection *connection;
    bool exposed; /* some of it has been given to a socket */
    uint8_t stalls;
    int result;
    uint64_t queued_ms;
    TAILQ_ENTRY(osd_request) link;
    LIST_ENTRY(osd_request) bucket_link;
};

TAILQ_HEAD(osd_request_list, osd_request);

/* What the connections of one thread share. */
struct osd_workspace {
    int epoll_fd;
    struct osd_request_list answered; /* for the owner to call back, once no connection is in the middle of anything */
    LIST_HEAD(, osd_request) awaited[REQUEST_BUCKETS];
    uint8_t scratch[SCRATCH_BYTES];
};

/* Starts zeroed but for the first two fields. */
struct osd_connection {
    struct osd_workspace *workspace;
    const struct osd_identity *identity;

    enum {
        CONNECTION_CLOSED,
        CONNECTION_GREETING,
        CONNECTION_READY
    } state;
    bool refused; /* the last handshake was */
    int fd;
    bool awaiting_room;
    int wake_bytes; /* SO_RCVLOWAT, or 0 for its default */
    struct ceph_address address;
    struct handshake *handshake;
    uint64_t sequence;
    struct osd_request_list unsent, sent;
    size_t sent_of_first; /* bytes of the first unsent request */
    struct osd_request *receiving;
    struct frame_decoder decoder;
};

/* When one of these three returns false, the connection has to be closed. Its epoll events point to it. */
bool osd_connection_open(struct osd_connection *connection, const struct ceph_address *address);
bool osd_connection_send(struct osd_connection *connection);
bool osd_connection_receive(struct osd_connection *connection);

/* On a ready connection. Nothing is sent until osd_connection_send(). */
void osd_connection_enqueue(struct osd_connection *connection, struct osd_request *request);

/* Discards whatever the socket still holds, and moves the requests to `orphans`, oldest first. */
void osd_connection_close(struct osd_connection *connection, struct osd_request_list *orphans);

static inline bool osd_connection_is_idle(const struct osd_connection *connection)
{
    return TAILQ_EMPTY(&connection->sent) && TAILQ_EMPTY(&connection->unsent);
}
