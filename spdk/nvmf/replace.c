/* Gives a namespace another bdev within one pause, so that no host ever finds it missing. */
#include "nvmf/subsystem.h"

#include "spdk/string.h"

struct replacement {
    char *nqn, *bdev_name;
    uint32_t nsid;
    struct spdk_jsonrpc_request *request;
    int rc;
};

static void free_replacement(struct replacement *p)
{
    free(p->nqn);
    free(p->bdev_name);
    free(p);
}

static void end_replacement(struct spdk_nvmf_subsystem *subsystem, void *arg, int status)
{
    struct replacement *p = arg;
    int rc = p->rc ? p->rc : status;

    if (rc)
        rpc_fail(p->request, rc, "Cannot put %s in namespace %u: %s", p->bdev_name, p->nsid, spdk_strerror(-rc));
    else
        spdk_jsonrpc_send_bool_response(p->request, true);
    free_replacement(p);
}

/* After a failure the namespace may be gone. */
static int replace(struct spdk_nvmf_subsystem *subsystem, const struct replacement *p)
{
    struct spdk_nvmf_ns *ns = spdk_nvmf_subsystem_get_ns(subsystem, p->nsid);
    TAILQ_HEAD(, spdk_nvmf_host) hosts = TAILQ_HEAD_INITIALIZER(hosts);
    struct spdk_nvmf_host *host, *next;

    if (!ns || !spdk_bdev_get_by_name(p->bdev_name))
        return -ENODEV;
    struct spdk_nvmf_ns_opts opts = ns->opts;
    opts.anagrpid = ns->anagrpid;
    opts.no_auto_visible = !ns->always_visible;
    TAILQ_CONCAT(&hosts, &ns->hosts, link);
    spdk_nvmf_subsystem_remove_ns(subsystem, p->nsid);
    int rc = spdk_nvmf_subsystem_add_ns_ext(subsystem, p->bdev_name, &opts, sizeof(opts), NULL) ? 0 : -EIO;
    TAILQ_FOREACH_SAFE (host, &hosts, link, next) {
        if (rc == 0 && opts.no_auto_visible)
            rc = spdk_nvmf_ns_add_host(subsystem, p->nsid, host->nqn, 0);
        free(host);
    }
    return rc;
}

static void paused(struct spdk_nvmf_subsystem *subsystem, void *arg, int status)
{
    struct replacement *p = arg;

    if (status)
        return end_replacement(subsystem, p, status);
    p->rc = replace(subsystem, p);
    if ((status = spdk_nvmf_subsystem_resume(subsystem, end_replacement, p)))
        end_replacement(subsystem, p, status);
}

/* The pause waits for the namespace's I/O, so withdraw an image first. */
static void rpc_replace_bdev(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct replacement, nqn, spdk_json_decode_string),
        RPC_REQUIRED(struct replacement, nsid, spdk_json_decode_uint32),
        RPC_REQUIRED(struct replacement, bdev_name, spdk_json_decode_string),
    };
    struct replacement *p = rpc_alloc(request, sizeof(*p));
    struct spdk_nvmf_subsystem *subsystem;

    if (!p)
        return;
    p->request = request;
    if (!rpc_decode(request, params, decoders, p) || !(subsystem = find_subsystem(request, p->nqn)))
        return free_replacement(p);
    int rc = spdk_nvmf_subsystem_pause(subsystem, p->nsid, paused, p);
    if (rc)
        end_replacement(subsystem, p, rc);
}
SPDK_RPC_REGISTER("gateway_replace_bdev", rpc_replace_bdev, SPDK_RPC_RUNTIME)
