/*
 * Bounds the memory that librbd takes. It starts work on all of a request's objects at once, and copies a clone's
 * whole object up for the smallest write, so requests get shares (util/shares.h) by what they fan out to.
 */
#pragma once

#include "bdev/lane.h"

/* Before any I/O. */
void footprint_set_budget(uint64_t bytes_per_reactor);

/* In the job that opens the image. */
void footprint_open(struct rbd_bdev *rbd);

/* On a reactor that has a lane of the bdev. Sets the accounts of the namespace, its pool and the offset's OSD. */
void footprint_find_accounts(struct rbd_bdev *rbd, uint64_t offset, struct share_user *user);

/* How much of the `length` bytes that are left of a zeroing should go to librbd next. */
uint64_t footprint_zeroing_piece(const struct rbd_bdev *rbd, const struct rbd_request *request, uint64_t length);

/*
 * Returns false if the request has to wait. Its `done` is then called once it has its share, or after a recall
 * with a `result` of -EWITHDRAWN. The share is kept until footprint_return().
 */
bool footprint_take(struct rbd_io *io);
void footprint_return(struct rbd_io *io);
void footprint_recall(struct lane *lane);
