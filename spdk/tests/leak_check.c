/* Linked into a target that is built with AddressSanitizer. The target ends by _exit(), which checks for no leaks. */
#include <sanitizer/lsan_interface.h>

#include "util/rpc.h"

/*
 * Two things only look lost. Each open image has a lock-free queue in librbd, whose pointers are tagged; our code has
 * no such call. And a visit to all reactors travels in a message in DPDK's memory, which is not searched.
 */
const char *__lsan_default_suppressions(void)
{
    return "leak:posix_memalign\nleak:spdk_for_each_\n";
}

static void rpc_find_leaks(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    spdk_jsonrpc_send_bool_response(request, __lsan_do_recoverable_leak_check() != 0);
}
SPDK_RPC_REGISTER("sanitizer_find_leaks", rpc_find_leaks, SPDK_RPC_RUNTIME)
