/* A connection to one OSD, and the requests on it. It matches replies to requests, and decides nothing else. */
#pragma once

#include "osd/request.h"

#define REQUEST_BUCKETS 4096

struct osd_link;

/* What the links of one thread share. */
struct osd_workspace {
    struct osd_request_list answered; /* for the owner to call back, once no link is in the middle of anything */
    void (*stirred)(struct osd_link *link, uint32_t events);
    LIST_HEAD(, osd_request) awaited[REQUEST_BUCKETS];
    struct msgr_workspace msgr;
};

struct osd_link {
    struct msgr_connection connection;
    struct osd_workspace *workspace;
    struct osd_request_list unsealed, sealed;

    /* The message that is arriving is a reply to this request, or these maps, or neither. */
    struct osd_request *answering;
    struct iovec maps;
};

/* It starts closed. Open it, send and receive with the msgr_* calls. */
void osd_link_init(struct osd_link *link, struct osd_workspace *workspace, const struct msgr_identity *identity);

/* On a ready connection. Nothing is sent until msgr_send(). */
void osd_link_enqueue(struct osd_link *link, struct osd_request *request);

/* Closes the connection, and moves the requests to `orphans`, oldest first, with `exposed` up to date. */
void osd_link_close(struct osd_link *link, struct osd_request_list *orphans);

/* Whether the kernel has done with the data of a request that has left its link. If not, ask again later. */
bool osd_request_reclaim_data(struct osd_request *request);

static inline bool osd_link_is_idle(const struct osd_link *link)
{
    return TAILQ_EMPTY(&link->sealed) && TAILQ_EMPTY(&link->unsealed);
}
