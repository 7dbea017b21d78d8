/*
 * An OSD gives the same answer for an object that a snapshot never had and for a snapshot that has been removed. librbd
 * removes one as soon as its last clone is flattened, before it tells that clone's users, and never tells those of the
 * clone's own clones. So a missing object counts as a hole only by the snapshot's object map, or if the snapshot is
 * still kept afterwards.
 */
#pragma once

#include "direct/image.h"

struct hole {
    struct direct_image *direct;
    struct ancestor *ancestor;
    uint64_t object;
    void (*checked)(struct hole *hole); /* if it is one, the ancestor's table says so by then */
    struct mailbox *home;               /* where `checked` is called */

    struct letter letter;
    STAILQ_ENTRY(hole) entry;
};

/* On a reactor, after the OSD's answer. */
void holes_check(struct hole *hole);
