/* The bdev_rbd_* calls: parsing and checks. */
#include "bdev/io.h"

#include "spdk/string.h"

#include "util/rpc.h"

#define MIN_BLOCK_SIZE 512
#define MAX_BLOCK_SIZE (64 * 1024)

struct image_params {
    char *name;
    bool auto_resize, grow, faulty;
    struct spdk_json_val *fenced;
};

static const struct spdk_json_object_decoder NAME_ONLY[] = {
    RPC_REQUIRED(struct image_params, name, spdk_json_decode_string),
};

static struct rbd_image *find_image(struct spdk_jsonrpc_request *request, const char *name)
{
    struct rbd_image *image = rbd_image_of(spdk_bdev_get_by_name(name));

    if (image && !image->closing)
        return image;
    rpc_fail(request, -ENODEV, "No RBD bdev %s", name);
    return NULL;
}

/* Decodes the parameters and finds the image that they name, or answers the request. */
static struct rbd_image *decode_image(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params,
                                      const struct spdk_json_object_decoder *decoders, size_t count,
                                      struct image_params *p)
{
    struct rbd_image *image =
        rpc_decode_fields(request, params, decoders, count, p) ? find_image(request, p->name) : NULL;

    free(p->name);
    return image;
}

static int decode_format(const struct spdk_json_val *value, void *out)
{
    bool luks1 = spdk_json_strequal(value, "luks1");

    *(rbd_encryption_format_t *)out = luks1 ? RBD_ENCRYPTION_FORMAT_LUKS1 : RBD_ENCRYPTION_FORMAT_LUKS2;
    return luks1 || spdk_json_strequal(value, "luks2") ? 0 : -EINVAL;
}

static int decode_layer(const struct spdk_json_val *value, void *out)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct rbd_encryption_layer, format, decode_format),
        RPC_REQUIRED(struct rbd_encryption_layer, passphrase, spdk_json_decode_string),
    };

    return spdk_json_decode_object(value, decoders, SPDK_COUNTOF(decoders), out);
}

static int decode_encryption(const struct spdk_json_val *value, void *out)
{
    struct rbd_encryption *encryption = out;

    return spdk_json_decode_array(value, decode_layer, encryption->layers, MAX_ENCRYPTION_LAYERS, &encryption->count,
                                  sizeof(encryption->layers[0]));
}

static void rpc_create(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct rbd_image_spec, name, spdk_json_decode_string),
        RPC_REQUIRED(struct rbd_image_spec, uuid, spdk_json_decode_uuid),
        RPC_REQUIRED(struct rbd_image_spec, cluster_name, spdk_json_decode_string),
        RPC_REQUIRED(struct rbd_image_spec, pool_name, spdk_json_decode_string),
        RPC_OPTIONAL(struct rbd_image_spec, namespace_name, spdk_json_decode_string),
        RPC_REQUIRED(struct rbd_image_spec, rbd_name, spdk_json_decode_string),
        RPC_OPTIONAL(struct rbd_image_spec, pool_id, spdk_json_decode_uint64),
        RPC_OPTIONAL(struct rbd_image_spec, image_id, spdk_json_decode_string),
        RPC_REQUIRED(struct rbd_image_spec, block_size, spdk_json_decode_uint32),
        RPC_OPTIONAL(struct rbd_image_spec, read_only, spdk_json_decode_bool),
        RPC_OPTIONAL(struct rbd_image_spec, auto_resize, spdk_json_decode_bool),
        RPC_OPTIONAL(struct rbd_image_spec, direct, spdk_json_decode_bool),
        RPC_OPTIONAL(struct rbd_image_spec, exclusive, spdk_json_decode_bool),
        RPC_OPTIONAL(struct rbd_image_spec, encryption, decode_encryption),
    };
    struct rbd_image_spec spec = {.pool_id = POOL_BY_NAME, .auto_resize = true, .direct = true};

    if (rpc_decode(request, params, decoders, &spec)) {
        if (!spdk_u32_is_pow2(spec.block_size) || spec.block_size < MIN_BLOCK_SIZE || spec.block_size > MAX_BLOCK_SIZE)
            rpc_fail(request, -EINVAL, "Block size %u is not a power of two from %d to %d", spec.block_size,
                     MIN_BLOCK_SIZE, MAX_BLOCK_SIZE);
        else if (spdk_bdev_get_by_name(spec.name))
            rpc_fail(request, -EEXIST, "Bdev %s exists", spec.name);
        else
            return rbd_image_create(&spec, request);
    }
    rbd_image_spec_free(&spec);
}
SPDK_RPC_REGISTER("bdev_rbd_create", rpc_create, SPDK_RPC_RUNTIME)

static void deleted(void *request, int rc)
{
    if (rc < 0)
        rpc_fail(request, rc, "Cannot delete the bdev: %s", spdk_strerror(-rc));
    else
        spdk_jsonrpc_send_bool_response(request, true);
}

static void rpc_delete(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    struct rbd_image *image = decode_image(request, params, NAME_ONLY, 1, &(struct image_params){0});
    int rc = image ? spdk_bdev_unregister_by_name(image->spec.name, &g_rbd_module, deleted, request) : 0;

    if (rc < 0)
        deleted(request, rc);
}
SPDK_RPC_REGISTER("bdev_rbd_delete", rpc_delete, SPDK_RPC_RUNTIME)

static void rpc_refresh(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct image_params, name, spdk_json_decode_string),
        RPC_REQUIRED(struct image_params, auto_resize, spdk_json_decode_bool),
        RPC_OPTIONAL(struct image_params, grow, spdk_json_decode_bool),
    };
    struct image_params p = {0};
    struct rbd_image *image = decode_image(request, params, decoders, SPDK_COUNTOF(decoders), &p);

    if (image) {
        image->spec.auto_resize = p.auto_resize;
        rbd_image_refresh(image, p.grow, request);
    }
}
SPDK_RPC_REGISTER("bdev_rbd_refresh", rpc_refresh, SPDK_RPC_RUNTIME)

static int decode_addresses(const struct spdk_json_val *value, void *out)
{
    return value->type == SPDK_JSON_VAL_ARRAY_BEGIN ? rpc_decode_raw(value, out) : -EINVAL;
}

static void rpc_serve(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct image_params, name, spdk_json_decode_string),
        RPC_OPTIONAL(struct image_params, fenced, decode_addresses),
    };
    struct image_params p = {0};
    struct rbd_image *image = decode_image(request, params, decoders, SPDK_COUNTOF(decoders), &p);

    if (image)
        rbd_image_serve(image, p.fenced, request);
}
SPDK_RPC_REGISTER("bdev_rbd_serve", rpc_serve, SPDK_RPC_RUNTIME)

static void rpc_withdraw(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    struct rbd_image *image = decode_image(request, params, NAME_ONLY, 1, &(struct image_params){0});

    if (image)
        rbd_image_withdraw(image, request);
}
SPDK_RPC_REGISTER("bdev_rbd_withdraw", rpc_withdraw, SPDK_RPC_RUNTIME)

static void rpc_get_images(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_OPTIONAL(struct image_params, name, spdk_json_decode_string),
        RPC_OPTIONAL(struct image_params, faulty, spdk_json_decode_bool),
    };
    struct image_params p = {0};
    struct rbd_image *only = NULL;

    if (rpc_decode(request, params, decoders, &p) && (!p.name || (only = find_image(request, p.name)))) {
        struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(request);

        spdk_json_write_array_begin(w);
        for (struct spdk_bdev *b = only ? &only->bdev : spdk_bdev_first(); b; b = only ? NULL : spdk_bdev_next(b)) {
            struct rbd_image *image = rbd_image_of(b);

            if (image && (image->faulty || !p.faulty))
                rbd_image_write_info(image, w);
        }
        spdk_json_write_array_end(w);
        spdk_jsonrpc_end_result(request, w);
    }
    free(p.name);
}
SPDK_RPC_REGISTER("bdev_rbd_get_images", rpc_get_images, SPDK_RPC_RUNTIME)

static void write_numbers(struct spdk_json_write_ctx *w, const char *name, const uint64_t *numbers, size_t count)
{
    spdk_json_write_named_array_begin(w, name);
    for (size_t i = 0; i < count; i++) {
        /* Most buckets are empty, and formatting them would be most of the work. */
        if (numbers[i] == 0)
            spdk_json_write_val_raw(w, "0", 1);
        else
            spdk_json_write_uint64(w, numbers[i]);
    }
    spdk_json_write_array_end(w);
}

static void rpc_get_latency(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(request);
    uint64_t bounds_us[LATENCY_BUCKETS - 1];

    for (size_t i = 0; i < SPDK_COUNTOF(bounds_us); i++)
        bounds_us[i] = (uint64_t)LATENCY_FIRST_BOUND_US << i;
    spdk_json_write_object_begin(w);
    write_numbers(w, "bounds_us", bounds_us, SPDK_COUNTOF(bounds_us));
    spdk_json_write_named_array_begin(w, "images");
    for (struct spdk_bdev *bdev = spdk_bdev_first(); bdev; bdev = spdk_bdev_next(bdev)) {
        struct rbd_image *image = rbd_image_of(bdev);
        struct rbd_counters counters;

        if (!image)
            continue;
        rbd_image_read_counters(image, &counters);
        spdk_json_write_object_begin(w);
        spdk_json_write_named_string(w, "name", bdev->name);
        write_numbers(w, "read", counters.read_latency, LATENCY_BUCKETS);
        write_numbers(w, "write", counters.write_latency, LATENCY_BUCKETS);
        spdk_json_write_object_end(w);
    }
    spdk_json_write_array_end(w);
    spdk_json_write_object_end(w);
    spdk_jsonrpc_end_result(request, w);
}
SPDK_RPC_REGISTER("bdev_rbd_get_latency", rpc_get_latency, SPDK_RPC_RUNTIME)
