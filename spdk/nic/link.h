/*
 * A link is the card's connection to one subsystem, over all of its paths. SPDK's initiator takes an I/O queue on every
 * path for each thread that uses it, and a gateway may offer just one. So a single thread sends all of a link's I/O.
 */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/bdev.h"
#include "spdk/thread.h"

#include "util/mailbox.h"

struct link;

/* On the app thread. */
int link_start_threads(void);
/* Takes a reference to the link that `bdev` is a namespace of. Gives NULL for any other kind of device. */
int link_get(const struct spdk_bdev *bdev, struct link **link);
void link_put(struct link *link);

/* On any thread. */
bool link_is_shared(const struct link *link);
struct spdk_thread *link_thread(const struct link *link);
/* For I/O: SPDK runs only a few messages in each round, and aborts when too many wait. */
void link_post(const struct link *link, struct letter *letter);
