/* Reads what an image has no object for: from the cache, from its ancestors, or as zeros. */
#pragma once

#include "direct/holes.h"
#include "direct/lane.h"

struct inherited_read {
    /* Set by the caller. */
    struct rbd_request *request;
    struct direct_lane *lane; /* which has a sender */
    struct inheritance inheritance;
    uint64_t at, end; /* what remains of the request, in bytes of the image */

    struct ancestor *ancestor; /* that `osd` reads from */
    uint64_t fetched_at;       /* where it begins to, in bytes of the image */
    struct iovec stretch;      /* where to, if it reads ahead */
    bool is_for_cache;
    LIST_ENTRY(inherited_read) entry;
    struct inherited_reads followers; /* they want the same bytes, and will find them in the cache */
    struct osd_request osd;
    struct hole hole;
};

/* Returns true if it is done, or has declined the request, at once. Otherwise it calls the request's `done` then. */
bool inherit(struct inherited_read *read);
