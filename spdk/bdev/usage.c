/* How much of an image is allocated, for Identify. The control plane measures the images that these calls name. */
#include "bdev/lane.h"
#include "util/clock.h"
#include "util/rpc.h"

struct params {
    char *name;
    uint64_t unused_bytes;
    uint32_t rest_ms;
};

static bool take_if_changed(struct rbd_bdev *rbd, uint64_t rested_since_ns)
{
    struct usage *usage = &rbd->usage;
    struct rbd_counters counters;

    /* Another gateway may change it while it is withdrawn. */
    if (!rbd->admission.serving)
        usage->taken_ns = 0;
    if (!rbd->admission.serving || usage->taken_ns > rested_since_ns)
        return false;
    lanes_sum_counters(rbd, &counters);
    uint64_t ios = counters.librbd_ios + counters.direct_ios;
    if (usage->taken_ns && usage->ios == ios && usage->size_bytes == rbd->image.size_bytes)
        return false;
    usage->taken_ns = now_ns();
    usage->ios = ios;
    usage->size_bytes = rbd->image.size_bytes;
    return true;
}

static void rpc_take_changed(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct params, rest_ms, spdk_json_decode_uint32),
    };
    struct params p = {0};

    if (!rpc_decode(request, params, decoders, &p))
        return;
    uint64_t now = now_ns(), rested_since_ns = now - spdk_min(now, p.rest_ms * NS_PER_MS);
    struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(request);

    spdk_json_write_array_begin(w);
    for (struct spdk_bdev *bdev = spdk_bdev_first(); bdev; bdev = spdk_bdev_next(bdev)) {
        struct rbd_bdev *rbd = rbd_bdev_of(bdev);

        if (rbd && take_if_changed(rbd, rested_since_ns))
            spdk_json_write_string(w, bdev->name);
    }
    spdk_json_write_array_end(w);
    spdk_jsonrpc_end_result(request, w);
}
SPDK_RPC_REGISTER("bdev_rbd_take_changed", rpc_take_changed, SPDK_RPC_RUNTIME)

static void rpc_set_usage(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct params, name, spdk_json_decode_string),
        RPC_REQUIRED(struct params, unused_bytes, spdk_json_decode_uint64),
    };
    struct params p = {0};

    if (rpc_decode(request, params, decoders, &p)) {
        struct rbd_bdev *rbd = rbd_bdev_of(spdk_bdev_get_by_name(p.name));

        if (rbd)
            rbd->usage.unused_bytes = p.unused_bytes;
        spdk_jsonrpc_send_bool_response(request, rbd != NULL);
    }
    free(p.name);
}
SPDK_RPC_REGISTER("bdev_rbd_set_usage", rpc_set_usage, SPDK_RPC_RUNTIME)
