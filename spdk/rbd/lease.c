#include "rbd/lease.h"

#include "spdk/thread.h"

#include <stdatomic.h>

#include "rbd/client.h"
#include "rbd/fenced.h"
#include "util/clock.h"
#include "util/job.h"
#include "util/rpc.h"

#define NO_LEASE UINT64_MAX

struct lease_params {
    char *cluster_name, *pool_name, *object, *guard_key, *guard_value, *beat_key;
    uint32_t period_ms, lease_ms;
};

static struct {
    struct lease_params params;
    struct rbd_client *client;
    rados_ioctx_t pool;
    struct job first_renewal;
    struct spdk_poller *timer;
    atomic_bool renewing;
    rados_write_op_t op;
    uint64_t beats;
    uint64_t submitted_ns;
} g_lease;

static _Atomic uint64_t g_valid_until_ns = NO_LEASE;

bool lease_is_valid(void)
{
    return now_ns() < atomic_load_explicit(&g_valid_until_ns, memory_order_relaxed);
}

static void prepare_renewal(void)
{
    const struct lease_params *p = &g_lease.params;
    char counter[24];
    const char *key = p->beat_key, *value = counter;
    size_t length = snprintf(counter, sizeof(counter), "%" PRIu64, ++g_lease.beats);

    g_lease.op = rados_create_write_op();
    rados_write_op_omap_cmp(g_lease.op, p->guard_key, LIBRADOS_CMPXATTR_OP_EQ, p->guard_value, strlen(p->guard_value),
                            NULL);
    rados_write_op_omap_set(g_lease.op, &key, &value, &length, 1);
    g_lease.submitted_ns = now_ns();
}

static int conclude_renewal(int rc)
{
    if (rc == -ECANCELED || rc == -ENOENT)
        exit_fenced("its ownership record has changed");
    if (exit_if_fenced(rc) >= 0)
        atomic_store(&g_valid_until_ns, g_lease.submitted_ns + g_lease.params.lease_ms * NS_PER_MS);
    return rc;
}

static void renewal_answered(rados_completion_t completion, void *unused)
{
    conclude_renewal(rados_aio_get_return_value(completion));
    rados_aio_release(completion);
    atomic_store(&g_lease.renewing, false);
}

static void submit_renewal(void *unused)
{
    rados_completion_t completion;

    prepare_renewal();
    rados_aio_create_completion2(NULL, renewal_answered, &completion);
    if (rados_aio_write_op_operate(g_lease.op, g_lease.pool, completion, g_lease.params.object, NULL,
                                   LIBRADOS_OPERATION_FULL_FORCE) < 0) {
        rados_aio_release(completion);
        atomic_store(&g_lease.renewing, false);
    }
    rados_release_write_op(g_lease.op);
}

static void show_life(void *unused)
{
}

static int renew(void *unused)
{
    /* The beat tells peers that this gateway can serve, so every reactor has to have run. */
    if (!atomic_exchange(&g_lease.renewing, true))
        spdk_for_each_thread(show_life, NULL, submit_renewal);
    return SPDK_POLLER_BUSY;
}

static int renew_first(struct job *job)
{
    int rc = rados_ioctx_create(g_lease.client->rados, g_lease.params.pool_name, &g_lease.pool);

    if (rc < 0)
        return job_fail(job, rc, "Cannot open pool %s", g_lease.params.pool_name);
    prepare_renewal();
    rc = conclude_renewal(
        rados_write_op_operate(g_lease.op, g_lease.pool, g_lease.params.object, NULL, LIBRADOS_OPERATION_FULL_FORCE));
    rados_release_write_op(g_lease.op);
    if (rc >= 0)
        return 0;
    rados_ioctx_destroy(g_lease.pool);
    return job_fail(job, rc, "Cannot write to %s", g_lease.params.object);
}

static void forget_params(void)
{
    struct lease_params *p = &g_lease.params;

    free(p->cluster_name);
    free(p->pool_name);
    free(p->object);
    free(p->guard_key);
    free(p->guard_value);
    free(p->beat_key);
    *p = (struct lease_params){0};
}

static void first_renewal_done(struct job *job)
{
    if (job->rc == 0) {
        g_lease.timer = SPDK_POLLER_REGISTER(renew, NULL, g_lease.params.period_ms * 1000ULL);
    } else {
        rbd_client_put(g_lease.client);
        g_lease.client = NULL;
        forget_params();
    }
    job_reply(job);
}

void lease_stop(void)
{
    spdk_poller_unregister(&g_lease.timer);
}

static void rpc_lease_start(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct lease_params, cluster_name, spdk_json_decode_string),
        RPC_REQUIRED(struct lease_params, pool_name, spdk_json_decode_string),
        RPC_REQUIRED(struct lease_params, object, spdk_json_decode_string),
        RPC_REQUIRED(struct lease_params, guard_key, spdk_json_decode_string),
        RPC_REQUIRED(struct lease_params, guard_value, spdk_json_decode_string),
        RPC_REQUIRED(struct lease_params, beat_key, spdk_json_decode_string),
        RPC_REQUIRED(struct lease_params, period_ms, spdk_json_decode_uint32),
        RPC_REQUIRED(struct lease_params, lease_ms, spdk_json_decode_uint32),
    };
    struct lease_params *p = &g_lease.params;

    if (g_lease.client) {
        rpc_fail(request, -EEXIST, "The lease is already started");
        return;
    }
    if (rpc_decode(request, params, decoders, p)) {
        if (p->period_ms == 0 || p->lease_ms <= p->period_ms)
            rpc_fail(request, -EINVAL, "lease_ms must exceed period_ms, which must exceed 0");
        else if (!(g_lease.client = rbd_client_get(p->cluster_name)))
            rpc_fail(request, -ENODEV, "No Ceph client %s", p->cluster_name);
    }
    if (!g_lease.client) {
        forget_params();
        return;
    }
    g_lease.first_renewal = (struct job){.run = renew_first, .done = first_renewal_done, .request = request};
    job_start(&g_lease.first_renewal);
}
SPDK_RPC_REGISTER("gateway_lease_start", rpc_lease_start, SPDK_RPC_RUNTIME)
