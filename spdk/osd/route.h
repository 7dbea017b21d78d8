/* Where an OSD map puts a request, and what it means for the copies that were sent before. Pure functions. */
#pragma once

#include "osd/request.h"

struct route {
    const struct ceph_pool *pool; /* NULL if no request may go to it */
    struct ceph_pg_route pg;
    uint32_t pg_number, hash;
    bool open; /* not paused, and to an OSD that is up and speaks msgr2 */
    bool full; /* it is a write to a full pool, which only a resend may be */
};

struct route route_find(const struct ceph_map *map, const struct osd_call *call);

/* For a request on a connection: whether the OSD may have dropped it without a word, so that it must be sent again. */
bool route_may_have_dropped(const struct route *route, const struct osd_request *request);

enum resend_verdict {
    RESEND_NOW,   /* with the same id, so that an OSD which has done the write only repeats its answer */
    RESEND_LATER, /* a copy can still land, or the way will open */
    RESEND_NEVER, /* no copy can land any more, and we cannot send another: librbd may redo it */
};

enum primary_state {
    PRIMARY_READY,
    PRIMARY_UNCONNECTED,
    PRIMARY_REFUSES_US,
};

/* For a write whose connection ended after the socket had taken it. */
enum resend_verdict route_judge_resend(const struct ceph_map *map, const struct route *route,
                                       const struct osd_request *request, enum primary_state primary);
