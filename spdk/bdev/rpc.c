/* The bdev_rbd_* calls: parsing and checks. */
#include "spdk/string.h"

#include "spdk/env.h"

#include "bdev/admission.h"
#include "bdev/footprint.h"
#include "bdev/lane.h"
#include "bdev/module.h"
#include "bdev/serve.h"
#include "bdev/shared_limits.h"
#include "bdev/size.h"
#include "osd/queue.h"
#include "util/clock.h"
#include "util/rpc.h"

#define MIN_BLOCK_SIZE 512
#define MAX_BLOCK_SIZE (64 * 1024)
/* Long enough that a command which waits for the alarm loses nothing of its rate. */
#define SHORTEST_BURST_US 2000

struct image_params {
    char *name;
    bool auto_resize, grow, faulty;
    struct spdk_json_val *fenced, *members;
    uint64_t per_second[LIMIT_COUNT];
    uint32_t burst_us, age_ms;
};

static const struct spdk_json_object_decoder NAME_ONLY[] = {
    RPC_REQUIRED(struct image_params, name, spdk_json_decode_string),
};

static struct rbd_bdev *find_image(struct spdk_jsonrpc_request *request, const char *name)
{
    struct rbd_bdev *rbd = rbd_bdev_of(spdk_bdev_get_by_name(name));

    if (rbd && !rbd->closing)
        return rbd;
    rpc_fail(request, -ENODEV, "No RBD bdev %s", name);
    return NULL;
}

/* Decodes the parameters and finds the image that they name, or answers the request. */
static struct rbd_bdev *decode_image(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params,
                                     const struct spdk_json_object_decoder *decoders, size_t count,
                                     struct image_params *p)
{
    struct rbd_bdev *rbd = rpc_decode_fields(request, params, decoders, count, p) ? find_image(request, p->name) : NULL;

    free(p->name);
    return rbd;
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

static const char *const LIMIT_NAMES[LIMIT_COUNT] = {"commands", "bytes", "read_bytes", "written_bytes"};

static void write_info(struct rbd_bdev *rbd, struct spdk_json_write_ctx *w)
{
    uint64_t bdev_bytes = rbd->bdev.blockcnt * rbd->bdev.blocklen;
    struct rbd_counters counters;
    bool direct = false;
    const char *direct_reason = rbd->direct ? direct_describe(rbd->direct, &direct) : rbd->direct_obstacle;

    lanes_sum_counters(rbd, &counters);
    spdk_json_write_object_begin(w);
    spdk_json_write_named_string(w, "name", rbd->spec.name);
    spdk_json_write_named_uint64(w, "size", bdev_bytes);
    spdk_json_write_named_uint64(w, "image_size", rbd->image.size_bytes);
    spdk_json_write_named_bool(w, "shrunk", rbd->size.shrunk);
    spdk_json_write_named_bool(w, "serving", rbd->admission.serving);
    spdk_json_write_named_string(w, "error", rbd->image.error);
    spdk_json_write_named_bool(w, "direct", direct);
    spdk_json_write_named_string(w, "direct_reason", direct_reason);
    spdk_json_write_named_uint64(w, "direct_ios", counters.direct_ios);
    spdk_json_write_named_uint64(w, "librbd_ios", counters.librbd_ios);
    spdk_json_write_named_uint64(w, "waiting", counters.waiting);
    spdk_json_write_named_uint64(w, "changes", counters.changes);
    spdk_json_write_name(w, "fallbacks");
    reason_write_counts(w, &rbd->admission.reasons, KIND_FALLBACK);
    spdk_json_write_name(w, "failures");
    reason_write_counts(w, &rbd->admission.reasons, KIND_FAILURE);
    spdk_json_write_name(w, "waits");
    reason_write_counts(w, &rbd->admission.reasons, KIND_WAIT);
    spdk_json_write_named_object_begin(w, "limits");
    for (int i = 0; i < LIMIT_COUNT; i++) {
        if (rbd->admission.limits.per_second[i])
            spdk_json_write_named_uint64(w, LIMIT_NAMES[i], rbd->admission.limits.per_second[i]);
    }
    spdk_json_write_object_end(w);
    spdk_json_write_object_end(w);
}

static void reply_with_info(struct rbd_bdev *rbd, struct job *job)
{
    if (job->rc < 0)
        return job_reply(job);
    struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(job->request);
    write_info(rbd, w);
    spdk_jsonrpc_end_result(job->request, w);
}

#define CREATE_FIELD(part, field, decode, optional)                                                                    \
    {#field, offsetof(struct rbd_bdev_params, part.field), decode, optional}

static void rpc_create(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        CREATE_FIELD(bdev, name, spdk_json_decode_string, false),
        CREATE_FIELD(bdev, uuid, spdk_json_decode_uuid, false),
        CREATE_FIELD(bdev, block_size, spdk_json_decode_uint32, false),
        CREATE_FIELD(bdev, read_only, spdk_json_decode_bool, true),
        CREATE_FIELD(bdev, direct, spdk_json_decode_bool, true),
        CREATE_FIELD(bdev, exclusive, spdk_json_decode_bool, true),
        CREATE_FIELD(image, cluster_name, spdk_json_decode_string, false),
        CREATE_FIELD(image, pool_name, spdk_json_decode_string, false),
        CREATE_FIELD(image, namespace_name, spdk_json_decode_string, true),
        CREATE_FIELD(image, rbd_name, spdk_json_decode_string, false),
        CREATE_FIELD(image, pool_id, spdk_json_decode_uint64, true),
        CREATE_FIELD(image, image_id, spdk_json_decode_string, true),
        CREATE_FIELD(image, encryption, decode_encryption, true),
        RPC_OPTIONAL(struct rbd_bdev_params, auto_resize, spdk_json_decode_bool),
    };
    struct rbd_bdev_params p = {.bdev.direct = true, .image.pool_id = POOL_BY_NAME, .auto_resize = true};

    if (rpc_decode(request, params, decoders, &p)) {
        uint32_t block_size = p.bdev.block_size;

        if (!spdk_u32_is_pow2(block_size) || block_size < MIN_BLOCK_SIZE || block_size > MAX_BLOCK_SIZE)
            rpc_fail(request, -EINVAL, "Block size %u is not a power of two from %d to %d", block_size, MIN_BLOCK_SIZE,
                     MAX_BLOCK_SIZE);
        else if (spdk_bdev_get_by_name(p.bdev.name))
            rpc_fail(request, -EEXIST, "Bdev %s exists", p.bdev.name);
        else
            return rbd_bdev_create(&p, request, reply_with_info);
    }
    rbd_bdev_params_free(&p);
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
    struct rbd_bdev *rbd = decode_image(request, params, NAME_ONLY, 1, &(struct image_params){0});
    int rc = rbd ? spdk_bdev_unregister_by_name(rbd->spec.name, &g_rbd_module, deleted, request) : 0;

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
    struct rbd_bdev *rbd = decode_image(request, params, decoders, SPDK_COUNTOF(decoders), &p);

    if (rbd) {
        rbd->size.auto_resize = p.auto_resize;
        size_refresh(rbd, p.grow, request, reply_with_info);
    }
}
SPDK_RPC_REGISTER("bdev_rbd_refresh", rpc_refresh, SPDK_RPC_RUNTIME)

static int decode_list(const struct spdk_json_val *value, void *out)
{
    return value->type == SPDK_JSON_VAL_ARRAY_BEGIN ? rpc_decode_raw(value, out) : -EINVAL;
}

static void rpc_serve(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct image_params, name, spdk_json_decode_string),
        RPC_OPTIONAL(struct image_params, fenced, decode_list),
    };
    struct image_params p = {0};
    struct rbd_bdev *rbd = decode_image(request, params, decoders, SPDK_COUNTOF(decoders), &p);

    if (rbd)
        rbd_bdev_serve(rbd, p.fenced, request);
}
SPDK_RPC_REGISTER("bdev_rbd_serve", rpc_serve, SPDK_RPC_RUNTIME)

static void rpc_withdraw(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    struct rbd_bdev *rbd = decode_image(request, params, NAME_ONLY, 1, &(struct image_params){0});

    if (rbd)
        rbd_bdev_withdraw(rbd, request);
}
SPDK_RPC_REGISTER("bdev_rbd_withdraw", rpc_withdraw, SPDK_RPC_RUNTIME)

static void rpc_call_off_withdrawal(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    struct rbd_bdev *rbd = decode_image(request, params, NAME_ONLY, 1, &(struct image_params){0});

    if (rbd) {
        rbd_bdev_call_off_withdrawal(rbd);
        spdk_jsonrpc_send_bool_response(request, true);
    }
}
SPDK_RPC_REGISTER("bdev_rbd_call_off_withdrawal", rpc_call_off_withdrawal, SPDK_RPC_RUNTIME)

/* Answers with an array of what `write` has to say of each bdev, given the time that was `age_ms` ago. */
static void list_by_age(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params,
                        void (*write)(struct rbd_bdev *rbd, uint64_t time_ms, struct spdk_json_write_ctx *w))
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct image_params, age_ms, spdk_json_decode_uint32),
    };
    struct image_params p = {0};

    if (!rpc_decode(request, params, decoders, &p))
        return;
    uint64_t now = coarse_now_ms();
    struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(request);

    spdk_json_write_array_begin(w);
    for (struct spdk_bdev *bdev = spdk_bdev_first(); bdev; bdev = spdk_bdev_next(bdev)) {
        struct rbd_bdev *rbd = rbd_bdev_of(bdev);

        if (rbd)
            write(rbd, now - spdk_min(p.age_ms, now), w);
    }
    spdk_json_write_array_end(w);
    spdk_jsonrpc_end_result(request, w);
}

static void write_if_stuck(struct rbd_bdev *rbd, uint64_t time_ms, struct spdk_json_write_ctx *w)
{
    if (lanes_have_command_from_before(rbd, time_ms))
        spdk_json_write_string(w, rbd->bdev.name);
}

static void rpc_get_stuck(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    list_by_age(request, params, write_if_stuck);
}
SPDK_RPC_REGISTER("bdev_rbd_get_stuck", rpc_get_stuck, SPDK_RPC_RUNTIME)

static void write_if_failing(struct rbd_bdev *rbd, uint64_t time_ms, struct spdk_json_write_ctx *w)
{
    bool lacks_keys = rbd->image.line.lacks_keys;

    if (!rbd->admission.serving || !(lacks_keys || rbd->admission.last_error_ms > time_ms))
        return;
    spdk_json_write_object_begin(w);
    spdk_json_write_named_string(w, "name", rbd->bdev.name);
    spdk_json_write_named_int32(w, "error", rbd->admission.last_error);
    spdk_json_write_named_bool(w, "lacks_keys", lacks_keys);
    spdk_json_write_object_end(w);
}

static void rpc_get_failing(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    list_by_age(request, params, write_if_failing);
}
SPDK_RPC_REGISTER("bdev_rbd_get_failing", rpc_get_failing, SPDK_RPC_RUNTIME)

#define LIMIT_FIELD(limit)                                                                                             \
    {LIMIT_NAMES[limit], offsetof(struct image_params, per_second[limit]), spdk_json_decode_uint64, true}

#define LIMIT_FIELDS                                                                                                   \
    RPC_REQUIRED(struct image_params, name, spdk_json_decode_string),                                                  \
        RPC_OPTIONAL(struct image_params, burst_us, spdk_json_decode_uint32), LIMIT_FIELD(LIMIT_COMMANDS),             \
        LIMIT_FIELD(LIMIT_BYTES), LIMIT_FIELD(LIMIT_READ_BYTES), LIMIT_FIELD(LIMIT_WRITTEN_BYTES)

static uint64_t burst_ns(const struct image_params *p)
{
    return spdk_max(p->burst_us, SHORTEST_BURST_US) * NS_PER_US;
}

static void rpc_set_limits(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    const struct spdk_json_object_decoder decoders[] = {LIMIT_FIELDS};
    struct image_params p = {0};
    struct rbd_bdev *rbd = decode_image(request, params, decoders, SPDK_COUNTOF(decoders), &p);

    if (rbd) {
        admission_set_limits(rbd, p.per_second, burst_ns(&p));
        spdk_jsonrpc_send_bool_response(request, true);
    }
}
SPDK_RPC_REGISTER("bdev_rbd_set_limits", rpc_set_limits, SPDK_RPC_RUNTIME)

/* Members that have been deleted meanwhile are left out. */
static int join_members(const struct image_params *p)
{
    int rc = 0;

    for (struct spdk_json_val *value = spdk_json_array_first(p->members); value && !rc; value = spdk_json_next(value)) {
        char *name = spdk_json_strdup(value);
        struct rbd_bdev *rbd = name ? rbd_bdev_of(spdk_bdev_get_by_name(name)) : NULL;

        if (rbd)
            rc = shared_limits_join(rbd, p->name);
        free(name);
    }
    return rc;
}

static void rpc_set_shared_limits(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    const struct spdk_json_object_decoder decoders[] = {LIMIT_FIELDS,
                                                        RPC_REQUIRED(struct image_params, members, decode_list)};
    struct image_params p = {0};

    if (rpc_decode(request, params, decoders, &p)) {
        int rc = join_members(&p);

        shared_limits_set(p.name, p.per_second, burst_ns(&p));
        if (rc < 0)
            rpc_fail(request, rc, "Cannot put a bdev under the limits of %s: %s", p.name, spdk_strerror(-rc));
        else
            spdk_jsonrpc_send_bool_response(request, true);
    }
    free(p.name);
}
SPDK_RPC_REGISTER("bdev_rbd_set_shared_limits", rpc_set_shared_limits, SPDK_RPC_RUNTIME)

static void rpc_get_images(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_OPTIONAL(struct image_params, name, spdk_json_decode_string),
        RPC_OPTIONAL(struct image_params, faulty, spdk_json_decode_bool),
    };
    struct image_params p = {0};
    struct rbd_bdev *only = NULL;

    if (rpc_decode(request, params, decoders, &p) && (!p.name || (only = find_image(request, p.name)))) {
        struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(request);

        spdk_json_write_array_begin(w);
        for (struct spdk_bdev *b = only ? &only->bdev : spdk_bdev_first(); b; b = only ? NULL : spdk_bdev_next(b)) {
            struct rbd_bdev *rbd = rbd_bdev_of(b);

            if (rbd && (rbd->image.gone || !p.faulty))
                write_info(rbd, w);
        }
        spdk_json_write_array_end(w);
        spdk_jsonrpc_end_result(request, w);
    }
    free(p.name);
}
SPDK_RPC_REGISTER("bdev_rbd_get_images", rpc_get_images, SPDK_RPC_RUNTIME)

static void write_numbers(struct spdk_json_write_ctx *w, const char *name, const _Atomic uint64_t *numbers,
                          size_t count)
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
    _Atomic uint64_t bounds_us[LATENCY_BUCKETS - 1];

    for (size_t i = 0; i < SPDK_COUNTOF(bounds_us); i++)
        bounds_us[i] = (uint64_t)LATENCY_FIRST_BOUND_US << i;
    spdk_json_write_object_begin(w);
    write_numbers(w, "bounds_us", bounds_us, SPDK_COUNTOF(bounds_us));
    spdk_json_write_named_array_begin(w, "images");
    for (struct spdk_bdev *bdev = spdk_bdev_first(); bdev; bdev = spdk_bdev_next(bdev)) {
        struct rbd_bdev *rbd = rbd_bdev_of(bdev);
        struct rbd_counters counters;

        if (!rbd)
            continue;
        lanes_sum_counters(rbd, &counters);
        spdk_json_write_object_begin(w);
        spdk_json_write_named_string(w, "name", bdev->name);
        write_numbers(w, "read", counters.latency[DIRECTION_READ], LATENCY_BUCKETS);
        write_numbers(w, "write", counters.latency[DIRECTION_WRITE], LATENCY_BUCKETS);
        spdk_json_write_object_end(w);
    }
    spdk_json_write_array_end(w);
    spdk_json_write_object_end(w);
    spdk_jsonrpc_end_result(request, w);
}
SPDK_RPC_REGISTER("bdev_rbd_get_latency", rpc_get_latency, SPDK_RPC_RUNTIME)

static void rpc_set_options(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {{"librbd_bytes", 0, spdk_json_decode_uint64}};
    uint64_t librbd_bytes;

    if (rpc_decode(request, params, decoders, &librbd_bytes)) {
        footprint_set_budget(librbd_bytes / spdk_env_get_core_count());
        spdk_jsonrpc_send_bool_response(request, true);
    }
}
SPDK_RPC_REGISTER("bdev_rbd_set_options", rpc_set_options, SPDK_RPC_STARTUP)

/* Only for a target whose buffers no guest can write to. */
static void rpc_create_parent_cache(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {{"bytes", 0, spdk_json_decode_uint64}};
    uint64_t bytes;

    if (!rpc_decode(request, params, decoders, &bytes))
        return;
    if (cache_create(bytes))
        spdk_jsonrpc_send_bool_response(request, true);
    else
        rpc_fail(request, -ENOMEM, "Cannot map %" PRIu64 " bytes for the cache of parents", bytes);
}
SPDK_RPC_REGISTER("gateway_create_parent_cache", rpc_create_parent_cache, SPDK_RPC_STARTUP)

static void rpc_get_parent_cache(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(request);
    struct cache_counts counts = cache_count();

    spdk_json_write_object_begin(w);
    spdk_json_write_named_uint64(w, "capacity_bytes", counts.capacity_bytes);
    spdk_json_write_named_uint64(w, "used_bytes", counts.used_bytes);
    spdk_json_write_named_uint64(w, "hit_bytes", counts.hit_bytes);
    spdk_json_write_named_uint64(w, "missed_bytes", counts.missed_bytes);
    spdk_json_write_object_end(w);
    spdk_jsonrpc_end_result(request, w);
}
SPDK_RPC_REGISTER("gateway_get_parent_cache", rpc_get_parent_cache, SPDK_RPC_RUNTIME)

static void rpc_get_osd_events(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(request);

    reason_write_counts(w, osd_events(), KIND_OSD_EVENT);
    spdk_jsonrpc_end_result(request, w);
}
SPDK_RPC_REGISTER("gateway_get_osd_events", rpc_get_osd_events, SPDK_RPC_RUNTIME)
