/* Taking an image over from another gateway, and handing it back. App thread. A call answers its `request`. */
#pragma once

#include "bdev/rbd_bdev.h"

/* What an application keeps with each image, in its `extension`, and carries from one gateway to the next. */
struct rbd_bdev_extension {
    void *(*create)(void);
    void (*destroy)(void *extension);
    int (*load)(struct rbd_bdev *rbd, struct job *job); /* in the job of a takeover */
    /* After that. Commands are held until it calls `done`. */
    void (*enforce)(struct rbd_bdev *rbd, struct job *job, void (*done)(struct job *job));
    void (*suspend)(struct rbd_bdev *rbd);      /* as a withdrawal begins */
    void (*await_stores)(struct rbd_bdev *rbd); /* in a job, before the lock is released or `load` is called */
};

/* NULL, or set before the application starts. */
extern const struct rbd_bdev_extension *g_rbd_bdev_extension;

void rbd_bdev_serve(struct rbd_bdev *rbd, struct spdk_json_val *fenced, struct spdk_jsonrpc_request *request);
void rbd_bdev_withdraw(struct rbd_bdev *rbd, struct spdk_jsonrpc_request *request);

/* Fails the pending withdrawal with ECANCELED, unless it is already releasing the lock. The image stays withdrawn. */
void rbd_bdev_call_off_withdrawal(struct rbd_bdev *rbd);
