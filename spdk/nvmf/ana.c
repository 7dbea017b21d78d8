/* Sets ANA states without SPDK's subsystem pause, behind which a failover could queue for as long as an OSD stalls. */
#include "nvmf/subsystem.h"

#define MAX_GROUPS 4096

struct ana_params {
    char *nqn;
    struct group_list {
        size_t count;
        uint32_t ids[MAX_GROUPS];
    } optimized;
};

struct ana_notice {
    struct spdk_jsonrpc_request *request;
    struct spdk_nvmf_subsystem *subsystem; /* only compared: it may be deleted meanwhile */
};

/* Reactors read each state as one word, so they see either the old one or the new one. */
static bool apply(struct spdk_nvmf_subsystem_listener *listener, const struct group_list *optimized)
{
    bool changed = false;

    for (uint32_t group = 1; group <= listener->subsystem->max_nsid; group++) {
        enum spdk_nvme_ana_state state = SPDK_NVME_ANA_INACCESSIBLE_STATE;

        for (size_t i = 0; i < optimized->count; i++) {
            if (optimized->ids[i] == group)
                state = SPDK_NVME_ANA_OPTIMIZED_STATE;
        }
        changed |= __atomic_exchange_n(&listener->ana_state[group - 1], state, __ATOMIC_RELEASE) != state;
    }
    listener->ana_state_change_count += changed;
    return changed;
}

/* Walks the reactor's own queues, since the subsystem's list of controllers belongs to another thread. */
static void notify_hosts(struct spdk_io_channel_iter *iterator)
{
    struct ana_notice *notice = spdk_io_channel_iter_get_ctx(iterator);
    struct spdk_nvmf_poll_group *group = spdk_io_channel_get_ctx(spdk_io_channel_iter_get_channel(iterator));
    struct spdk_nvmf_qpair *qpair, *next;

    TAILQ_FOREACH_SAFE (qpair, &group->qpairs, link, next) {
        if (qpair->ctrlr && qpair->ctrlr->admin_qpair == qpair && qpair->ctrlr->subsys == notice->subsystem)
            nvmf_ctrlr_async_event_ana_change_notice(qpair->ctrlr);
    }
    spdk_for_each_channel_continue(iterator, 0);
}

static void hosts_notified(struct spdk_io_channel_iter *iterator, int status)
{
    struct ana_notice *notice = spdk_io_channel_iter_get_ctx(iterator);

    spdk_jsonrpc_send_bool_response(notice->request, true);
    free(notice);
}

static void set_ana(struct spdk_jsonrpc_request *request, struct spdk_nvmf_subsystem *subsystem,
                    const struct group_list *optimized)
{
    struct spdk_nvmf_subsystem_listener *listener;
    struct ana_notice *notice = rpc_alloc(request, sizeof(*notice));
    bool changed = false;

    if (!notice)
        return;
    TAILQ_FOREACH (listener, &subsystem->listeners, link)
        changed |= apply(listener, optimized);
    if (changed) {
        *notice = (struct ana_notice){request, subsystem};
        spdk_for_each_channel(subsystem->tgt, notify_hosts, notice, hosts_notified);
    } else {
        spdk_jsonrpc_send_bool_response(request, true);
        free(notice);
    }
}

static int decode_groups(const struct spdk_json_val *value, void *out)
{
    struct group_list *groups = out;

    return spdk_json_decode_array(value, spdk_json_decode_uint32, groups->ids, MAX_GROUPS, &groups->count,
                                  sizeof(groups->ids[0]));
}

static void rpc_set_ana(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct ana_params, nqn, spdk_json_decode_string),
        RPC_REQUIRED(struct ana_params, optimized, decode_groups),
    };
    struct ana_params p = {0};
    struct spdk_nvmf_subsystem *subsystem;

    if (rpc_decode(request, params, decoders, &p) && (subsystem = find_subsystem(request, p.nqn)))
        set_ana(request, subsystem, &p.optimized);
    free(p.nqn);
}
SPDK_RPC_REGISTER("gateway_set_ana", rpc_set_ana, SPDK_RPC_RUNTIME)

struct regrouping {
    char *nqn;
    uint32_t nsid, anagrpid;
    struct spdk_jsonrpc_request *request;
    int rc;
};

static void end_regrouping(struct spdk_nvmf_subsystem *subsystem, void *arg, int status)
{
    struct regrouping *p = arg;
    int rc = p->rc ? p->rc : status;

    if (rc)
        rpc_fail(p->request, rc, "Cannot put namespace %u in ANA group %u", p->nsid, p->anagrpid);
    else
        spdk_jsonrpc_send_bool_response(p->request, true);
    free(p->nqn);
    free(p);
}

static void regroup(struct spdk_nvmf_subsystem *subsystem, void *arg, int status)
{
    struct regrouping *p = arg;

    if (status)
        return end_regrouping(subsystem, p, status);
    if (spdk_nvmf_subsystem_set_ns_ana_group(subsystem, p->nsid, p->anagrpid))
        p->rc = -EINVAL;
    if ((status = spdk_nvmf_subsystem_resume(subsystem, end_regrouping, p)))
        end_regrouping(subsystem, p, status);
}

/* This pauses the admin queues only. SPDK's call keeps them paused until the namespace's I/O ends, however stuck. */
static void rpc_set_ana_group(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct regrouping, nqn, spdk_json_decode_string),
        RPC_REQUIRED(struct regrouping, nsid, spdk_json_decode_uint32),
        RPC_REQUIRED(struct regrouping, anagrpid, spdk_json_decode_uint32),
    };
    struct regrouping *p = rpc_alloc(request, sizeof(*p));
    struct spdk_nvmf_subsystem *subsystem;

    if (!p)
        return;
    *p = (struct regrouping){.request = request};
    if (!rpc_decode(request, params, decoders, p) || !(subsystem = find_subsystem(request, p->nqn))) {
        free(p->nqn);
        free(p);
        return;
    }
    int rc = spdk_nvmf_subsystem_pause(subsystem, 0, regroup, p);
    if (rc)
        end_regrouping(subsystem, p, rc);
}
SPDK_RPC_REGISTER("gateway_set_ana_group", rpc_set_ana_group, SPDK_RPC_RUNTIME)
