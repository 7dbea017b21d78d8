/* SPDK's own view of subsystems and controllers, which its public headers keep opaque. */
#pragma once

#include "spdk/stdinc.h"

#include <nvmf/nvmf_internal.h>

#include "util/rpc.h"

/* Answers the request with ENODEV if there is no such subsystem. */
static inline struct spdk_nvmf_subsystem *find_subsystem(struct spdk_jsonrpc_request *request, const char *nqn)
{
    struct spdk_nvmf_subsystem *subsystem = spdk_nvmf_tgt_find_subsystem(spdk_nvmf_get_first_tgt(), nqn);

    if (!subsystem)
        rpc_fail(request, -ENODEV, "No subsystem %s", nqn);
    return subsystem;
}
