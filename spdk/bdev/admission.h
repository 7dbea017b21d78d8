/*
 * The one stage that every command passes, and the only place where one waits before it goes to Ceph:
 *
 *   refusal? -> its turn (order.h) -> the holds -> the limits (limits.h) -> dispatch.h -> proof -> answer
 *                                     ^-------- room in the pool (room.h) <-------'
 *
 * A command keeps its claim from the first step to the last. After each wait it may be refused again.
 */
#pragma once

#include "bdev/rbd_bdev.h"

int admission_init(void);
void admission_fini(void);

void admission_submit(struct spdk_io_channel *channel, struct spdk_bdev_io *bdev_io);

/* App thread. Commands wait until every hold is released. */
void admission_hold(struct rbd_bdev *rbd);
void admission_release(struct rbd_bdev *rbd);

/* App thread. When it stops serving, whatever has not been sent fails at once. */
void admission_set_serving(struct rbd_bdev *rbd, bool serving);

/* App thread. Commands that are waiting come under the new limits. */
void admission_set_limits(struct rbd_bdev *rbd, const uint64_t per_second[LIMIT_COUNT], uint64_t burst_ns);
/* The same, after a change to the limits that it shares. */
void admission_note_limits(struct rbd_bdev *rbd);

/* Any thread. Some of the changes that are under way may have lost their host, so reads wait for them too. */
void admission_orphan_changes(struct rbd_bdev *rbd);

/* The commands that wait in admission on the calling reactor, for all bdevs. */
uint64_t admission_waiting_here(void);
