/* A bdev's creation and removal. App thread. */
#pragma once

#include "bdev/rbd_bdev.h"

struct rbd_bdev_params {
    struct rbd_bdev_spec bdev;
    struct rbd_image_spec image;
    bool auto_resize;
};

void rbd_bdev_params_free(struct rbd_bdev_params *params);

/*
 * Takes over the strings in the parameters. Answers the request if it cannot even begin; otherwise it calls back with
 * the job that opened the image. If that failed, there is no bdev.
 */
void rbd_bdev_create(struct rbd_bdev_params *params, struct spdk_jsonrpc_request *request,
                     void (*done)(struct rbd_bdev *rbd, struct job *job));
