/* Linked into a target that is built with AddressSanitizer. The target ends by _exit(), which checks for no leaks. */
#include <sanitizer/lsan_interface.h>

#include "util/rpc.h"

static void rpc_find_leaks(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    spdk_jsonrpc_send_bool_response(request, __lsan_do_recoverable_leak_check() != 0);
}
SPDK_RPC_REGISTER("sanitizer_find_leaks", rpc_find_leaks, SPDK_RPC_RUNTIME)
