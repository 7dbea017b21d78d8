#include "util/rpc.h"

static bool is_known(const struct spdk_json_val *key, const struct spdk_json_object_decoder *decoders, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (spdk_json_strequal(key, decoders[i].name))
            return true;
    }
    return false;
}

bool rpc_decode_fields(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params,
                       const struct spdk_json_object_decoder *decoders, size_t count, void *out)
{
    static const struct spdk_json_val no_params[] = {{.type = SPDK_JSON_VAL_OBJECT_BEGIN},
                                                     {.type = SPDK_JSON_VAL_OBJECT_END}};
    struct spdk_json_val *object = (struct spdk_json_val *)(params ? params : no_params);

    if (object->type != SPDK_JSON_VAL_OBJECT_BEGIN) {
        rpc_fail(request, -EINVAL, "Parameters must be an object");
        return false;
    }
    for (struct spdk_json_val *key = spdk_json_object_first(object); key; key = spdk_json_next(key)) {
        if (!is_known(key, decoders, count)) {
            rpc_fail(request, -EINVAL, "Unknown parameter %.*s", (int)key->len, (const char *)key->start);
            return false;
        }
    }
    for (const struct spdk_json_object_decoder *field = decoders; field < decoders + count; field++) {
        struct spdk_json_val *value = NULL;

        spdk_json_find(object, field->name, NULL, &value, SPDK_JSON_VAL_ANY);
        bool absent = !value || value->type == SPDK_JSON_VAL_NULL;
        if (absent ? !field->optional : field->decode_func(value, (char *)out + field->offset) != 0) {
            rpc_fail(request, -EINVAL, "Parameter %s is %s", field->name, absent ? "missing" : "not valid");
            return false;
        }
    }
    return true;
}

int rpc_decode_raw(const struct spdk_json_val *value, void *out)
{
    *(const struct spdk_json_val **)out = value;
    return 0;
}

void *rpc_alloc(struct spdk_jsonrpc_request *request, size_t size)
{
    void *memory = calloc(1, size);

    if (!memory)
        rpc_fail(request, -ENOMEM, "Out of memory");
    return memory;
}

void free_secret(char *secret)
{
    if (secret)
        explicit_bzero(secret, strlen(secret));
    free(secret);
}
