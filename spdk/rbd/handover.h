/* What Ceph must be told when an image passes from one gateway to another. These block. */
#pragma once

#include "spdk/json.h"

#include "rbd/image.h"

/* Breaks the locks of the addresses in the array `fenced`, which may be NULL, and drops any cache. */
int rbd_image_take_over(struct rbd_image *image, struct spdk_json_val *fenced, struct job *job);

/* librbd then refuses every request for the lock. */
int rbd_image_lock_for_good(struct rbd_image *image, struct job *job);

int rbd_image_release_lock(struct rbd_image *image, struct job *job);

/* Blocks; not while direct writes are under way. The handle to take or release the lock with. No other keeps it. */
rbd_image_t rbd_image_lock_holder(struct rbd_image *image);
