/* DH-HMAC-CHAP and TLS keys, held in memory so that none is ever written to a file. */
#include "spdk/stdinc.h"
#include "spdk/keyring_module.h"
#include "spdk/string.h"

#include "util/rpc.h"

struct key_params {
    char *name, *key;
};

static char **secret_of(struct spdk_key *key)
{
    return spdk_key_get_ctx(key);
}

static size_t context_size(void)
{
    return sizeof(char *);
}

static int add_key(struct spdk_key *key, void *secret)
{
    *secret_of(key) = strdup(secret);
    return *secret_of(key) ? 0 : -ENOMEM;
}

static void remove_key(struct spdk_key *key)
{
    free_secret(*secret_of(key));
    *secret_of(key) = NULL;
}

static int get_key(struct spdk_key *key, void *buffer, int size)
{
    int length = strlen(*secret_of(key));

    if (length > size)
        return -ENOBUFS;
    memcpy(buffer, *secret_of(key), length);
    return length;
}

static struct spdk_keyring_module g_keyring = {
    .name = "memory",
    .get_ctx_size = context_size,
    .add_key = add_key,
    .remove_key = remove_key,
    .get_key = get_key,
};
SPDK_KEYRING_REGISTER_MODULE(memory, &g_keyring)

static void reply(struct spdk_jsonrpc_request *request, int rc, const char *verb, const char *name)
{
    if (rc < 0)
        rpc_fail(request, rc, "Cannot %s key %s: %s", verb, name, spdk_strerror(-rc));
    else
        spdk_jsonrpc_send_bool_response(request, true);
}

static void rpc_add_key(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct key_params, name, spdk_json_decode_string),
        RPC_REQUIRED(struct key_params, key, spdk_json_decode_string),
    };
    struct key_params p = {0};

    if (rpc_decode(request, params, decoders, &p)) {
        struct spdk_key_opts opts = {.size = sizeof(opts), .name = p.name, .module = &g_keyring, .ctx = p.key};

        reply(request, spdk_keyring_add_key(&opts), "add", p.name);
    }
    free(p.name);
    free_secret(p.key);
}
SPDK_RPC_REGISTER("keyring_memory_add_key", rpc_add_key, SPDK_RPC_RUNTIME)

static void rpc_remove_key(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct key_params, name, spdk_json_decode_string),
    };
    struct key_params p = {0};

    if (rpc_decode(request, params, decoders, &p))
        reply(request, spdk_keyring_remove_key(p.name, &g_keyring), "remove", p.name);
    free(p.name);
}
SPDK_RPC_REGISTER("keyring_memory_remove_key", rpc_remove_key, SPDK_RPC_RUNTIME)
