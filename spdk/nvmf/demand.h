/* A command's shares (util/shares.h) of what it needs before admission: buffers, and a bdev request for each range. */
#pragma once

#include "bdev/rbd_bdev.h"
#include "nvmf/subsystem.h"
#include "util/shares.h"

/* The bdev of an I/O command. NULL for any other command, and while its namespace is paused. */
struct rbd_bdev *demand_bdev_of(const struct spdk_nvmf_request *req);

/* The accounts that a command is charged to. `rbd` may be NULL. */
struct share_user demand_user_of(const struct spdk_nvmf_request *req, struct rbd_bdev *rbd);

/* If not, `resume` is called when it may. Any command but Dataset Management takes one request, and always may. */
bool demand_may_take_requests(struct spdk_nvmf_request *req, void (*resume)(struct spdk_nvmf_request *req));

/* Whether the command began to wait for a share before that time. */
bool demand_waited_before(const struct spdk_nvmf_request *req, uint64_t when_ns);
