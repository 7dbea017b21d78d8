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

/* On the queue's reactor. NULL also while the namespace is paused there, since it can then be removed at any time. */
static inline struct spdk_bdev *active_bdev(const struct spdk_nvmf_qpair *qpair, uint32_t nsid)
{
    const struct spdk_nvmf_subsystem_poll_group *group = &qpair->group->sgroups[qpair->ctrlr->subsys->id];

    if (nsid - 1 >= group->num_ns || !group->ns_info[nsid - 1].channel ||
        group->ns_info[nsid - 1].state != SPDK_NVMF_SUBSYSTEM_ACTIVE)
        return NULL;
    struct spdk_nvmf_ns *ns = _nvmf_subsystem_get_ns(qpair->ctrlr->subsys, nsid);
    return ns ? ns->bdev : NULL;
}
