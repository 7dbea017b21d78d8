/* How this target was compiled, for `nvmeof-cli doctor`. */
#include "util/rpc.h"

#include "spdk/config.h"

static void rpc_get_build(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    bool debug = false, slow_atomics = false;

#if defined(SPDK_CONFIG_DEBUG) || defined(__SANITIZE_ADDRESS__) || !defined(__OPTIMIZE__)
    debug = true;
#endif
#if defined(__aarch64__) && !defined(__ARM_FEATURE_ATOMICS)
    slow_atomics = true;
#endif
    struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(request);
    spdk_json_write_object_begin(w);
    spdk_json_write_named_bool(w, "debug", debug);
    spdk_json_write_named_bool(w, "slow_atomics", slow_atomics);
    spdk_json_write_object_end(w);
    spdk_jsonrpc_end_result(request, w);
}
SPDK_RPC_REGISTER("gateway_get_build", rpc_get_build, SPDK_RPC_RUNTIME)
