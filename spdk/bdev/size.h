/* Keeps a bdev's size in step with its image's. A bdev never shrinks. App thread, unless noted. */
#pragma once

#include "bdev/rbd_bdev.h"

/* Before the image is opened, and once the bdev is registered. */
void size_init(struct rbd_bdev *rbd, bool auto_resize);
void size_follow(struct rbd_bdev *rbd);

/* Rereads the size, and calls back with the job that did. With `grow`, the bdev grows even without auto_resize. */
void size_refresh(struct rbd_bdev *rbd, bool grow, struct spdk_jsonrpc_request *request,
                  void (*done)(struct rbd_bdev *rbd, struct job *job));
