/*
 * Changes that wait for room in a full pool. They wait here, in admission, and not in Ceph, which cannot give one back.
 *
 * A change that may take space is not sent while its pool is known to be full. One that an OSD refuses has had no
 * effect, or a part of one that a second attempt repeats. Either keeps its place in the order until there is room.
 *
 * That may be never, so a waiting change gives way, with a status that has its host send it again, where it would hold
 * up a deallocation, a Reservation Acquire, or the reads and the teardown that follow the loss of a host.
 */
#pragma once

#include "bdev/lane.h"

#define EGAVEWAY EAGAIN

/* App thread. Each of these ends a command's wait, on its reactor: to try it again, or to answer it with EGAVEWAY. */
int room_init(void (*retry)(struct rbd_io *io), void (*give_way)(struct rbd_io *io));
void room_fini(void);

/* Whether the request must not go to librbd now. */
bool room_is_lacking(struct rbd_bdev *rbd, const struct rbd_request *request);

/* For a command that has begun to wait for room. It is made ready to be sent again, from its start. */
void room_await(struct rbd_io *io);

static inline void room_end_wait(struct rbd_io *io)
{
    io->lane->rbd->admission.room.waiting--;
}

/* For a deallocation that has begun to wait for its turn. */
void room_clear_way(struct rbd_io *io);

/* Any thread. Call with 1 when a Reservation Acquire begins, and with -1 when it ends. */
void room_note_acquire(struct rbd_bdev *rbd, int change);
