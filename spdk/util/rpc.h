/* Shorthand for JSON-RPC handlers. */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/rpc.h"
#include "spdk/util.h"

#define RPC_REQUIRED(type, field, decode) {#field, offsetof(type, field), decode, false}
#define RPC_OPTIONAL(type, field, decode) {#field, offsetof(type, field), decode, true}

#define rpc_fail spdk_jsonrpc_send_error_response_fmt

/* Fills `out`, or answers the request with EINVAL and returns false. The caller frees decoded strings either way. */
#define rpc_decode(request, params, decoders, out)                                                                     \
    rpc_decode_fields(request, params, decoders, SPDK_COUNTOF(decoders), out)

bool rpc_decode_fields(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params,
                       const struct spdk_json_object_decoder *decoders, size_t count, void *out);

/* A decoder that keeps a pointer to the raw value, which lives as long as the request. */
int rpc_decode_raw(const struct spdk_json_val *value, void *out);

/* calloc() that answers the request with ENOMEM when it fails. */
void *rpc_alloc(struct spdk_jsonrpc_request *request, size_t size);

/* Wipes a secret string and frees it. */
void free_secret(char *secret);
