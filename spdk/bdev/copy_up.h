/*
 * Which of a clone's objects may still have to be copied up from its parent. A write to one is preceded by a call that
 * does only that: see copy_up() in rbd/engine.c.
 *
 * So is a read, while an image is migrated with its snapshots. librbd writes such an object once for each snapshot, and
 * makes only writes wait for the last: a read in between, or after a crash there, would get a snapshot's data.
 */
#pragma once

#include "bdev/rbd_bdev.h"

/* In the job that opens the image, and when the bdev is freed. */
void copy_ups_open(struct rbd_bdev *rbd);
void copy_ups_free(struct rbd_bdev *rbd);

/* The most that a request may copy up. */
uint64_t copy_up_bytes(const struct rbd_bdev *rbd, const struct rbd_request *request);

/* The `copy_up_at` for a request that is about to go to librbd. */
uint64_t copy_up_next(const struct rbd_bdev *rbd, const struct rbd_request *request);

/* For each answer of either engine. */
void copy_up_note_answer(struct rbd_bdev *rbd, const struct rbd_request *request);
