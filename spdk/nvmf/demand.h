/* A command's shares (util/shares.h) of what it needs before admission: buffers, and a bdev request for each range. */
#pragma once

#include "nvmf/subsystem.h"

/* If not, `resume` is called when it may. Any command but Dataset Management takes one request, and always may. */
bool demand_may_take_requests(struct spdk_nvmf_request *req, void (*resume)(struct spdk_nvmf_request *req));

/* Whether the command began to wait for a share before that time. */
bool demand_waited_before(const struct spdk_nvmf_request *req, uint64_t when_ns);
