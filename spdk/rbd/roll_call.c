/* Tells the live clients of an image from dead or frozen ones. The Python binding gives all answers or none. */
#include "rbd/client.h"
#include "rbd/watch.h"
#include "util/job.h"
#include "util/rpc.h"

struct roll_call {
    struct job job;
    char *cluster_name, *namespace_name, *object;
    uint64_t pool_id;
    uint32_t timeout_ms;
    struct rbd_client *client;
    struct notify_ack_t *answers;
    struct notify_timeout_t *silent;
    size_t answer_count, silent_count;
};

static int call_watchers(struct job *job)
{
    struct roll_call *call = SPDK_CONTAINEROF(job, struct roll_call, job);
    rados_ioctx_t pool;
    char *reply = NULL;
    size_t length = 0;
    int rc = rados_ioctx_create2(call->client->rados, call->pool_id, &pool);

    if (rc < 0)
        return job_fail(job, rc, "Cannot open the pool of %s", call->object);
    rados_ioctx_set_namespace(pool, call->namespace_name);
    rc = header_call_watchers(pool, call->object, call->timeout_ms, &reply, &length);
    if ((rc == 0 || rc == -ETIMEDOUT) && length > 0)
        rc = rados_decode_notify_response(reply, length, &call->answers, &call->answer_count, &call->silent,
                                          &call->silent_count);
    rados_buffer_free(reply);
    rados_ioctx_destroy(pool);
    return rc < 0 ? job_fail(job, rc, "Cannot notify the watchers of %s", call->object) : 0;
}

static void free_call(struct roll_call *call)
{
    if (call->client)
        rbd_client_put(call->client);
    rados_free_notify_response(call->answers, call->answer_count, call->silent);
    free(call->cluster_name);
    free(call->namespace_name);
    free(call->object);
    free(call);
}

static void reply_with_answers(struct job *job)
{
    struct roll_call *call = SPDK_CONTAINEROF(job, struct roll_call, job);

    if (job->rc < 0) {
        job_reply(job);
    } else {
        struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(job->request);

        spdk_json_write_array_begin(w);
        for (size_t i = 0; i < call->answer_count; i++)
            spdk_json_write_uint64(w, call->answers[i].notifier_id);
        spdk_json_write_array_end(w);
        spdk_jsonrpc_end_result(job->request, w);
    }
    free_call(call);
}

static void rpc_call_watchers(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct roll_call, cluster_name, spdk_json_decode_string),
        RPC_REQUIRED(struct roll_call, pool_id, spdk_json_decode_uint64),
        RPC_REQUIRED(struct roll_call, namespace_name, spdk_json_decode_string),
        RPC_REQUIRED(struct roll_call, object, spdk_json_decode_string),
        RPC_REQUIRED(struct roll_call, timeout_ms, spdk_json_decode_uint32),
    };
    struct roll_call *call = rpc_alloc(request, sizeof(*call));

    if (!call)
        return;
    *call = (struct roll_call){0};
    if (!rpc_decode(request, params, decoders, call))
        return free_call(call);
    if (!(call->client = rbd_client_get(call->cluster_name))) {
        rpc_fail(request, -ENODEV, "No Ceph client %s", call->cluster_name);
        return free_call(call);
    }
    call->job = (struct job){call_watchers, reply_with_answers, call->client->cpus, request};
    job_start(&call->job);
}
SPDK_RPC_REGISTER("rbd_call_watchers", rpc_call_watchers, SPDK_RPC_RUNTIME)
