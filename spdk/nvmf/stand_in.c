#include "nvmf/stand_in.h"

#include "spdk/nvme_spec.h"
#include "spdk/string.h"
#include "spdk/thread.h"

#include "bdev/command.h"
#include "util/rpc.h"

/* A host retries at once, so the answers are what paces it. */
#define ANSWER_PERIOD_US 100000

struct waiting_io {
    STAILQ_ENTRY(waiting_io) entry;
};

struct channel {
    STAILQ_HEAD(waiting_ios, waiting_io) waiting;
    struct spdk_poller *poller;
};

static void refuse(struct spdk_bdev_io *io)
{
    spdk_bdev_io_complete_nvme_status(io, 0, SPDK_NVME_SCT_PATH, SPDK_NVME_SC_ASYMMETRIC_ACCESS_TRANSITION);
}

static int answer_waiting(void *arg)
{
    struct channel *channel = arg;
    struct waiting_ios due = STAILQ_HEAD_INITIALIZER(due);
    struct waiting_io *io, *next;

    spdk_poller_unregister(&channel->poller);
    STAILQ_CONCAT(&due, &channel->waiting);
    STAILQ_FOREACH_SAFE (io, &due, entry, next)
        refuse(spdk_bdev_io_from_ctx(io));
    return SPDK_POLLER_BUSY;
}

static void submit(struct spdk_io_channel *io_channel, struct spdk_bdev_io *io)
{
    struct channel *channel = spdk_io_channel_get_ctx(io_channel);

    if (!channel->poller && !(channel->poller = SPDK_POLLER_REGISTER(answer_waiting, channel, ANSWER_PERIOD_US)))
        return refuse(io);
    STAILQ_INSERT_TAIL(&channel->waiting, (struct waiting_io *)io->driver_ctx, entry);
}

static int create_channel(void *device, void *channel)
{
    STAILQ_INIT(&((struct channel *)channel)->waiting);
    return 0;
}

/* It has a poller only while it has commands. */
static void destroy_channel(void *device, void *channel)
{
}

static void free_stand_in(void *arg)
{
    struct stand_in *stand_in = arg;

    free(stand_in->bdev.name);
    free(stand_in);
}

static int destruct(void *stand_in)
{
    spdk_io_device_unregister(stand_in, free_stand_in);
    return 0;
}

static int init_module(void)
{
    return 0;
}

static int io_size(void)
{
    return sizeof(struct waiting_io);
}

static struct spdk_bdev_module g_module = {.name = "stand_in", .module_init = init_module, .get_ctx_size = io_size};
SPDK_BDEV_MODULE_REGISTER(stand_in, &g_module)

static const struct spdk_bdev_fn_table FUNCTIONS = {
    .destruct = destruct,
    .submit_request = submit,
    .io_type_supported = command_is_supported,
    .get_io_channel = spdk_get_io_channel,
};

struct stand_in *stand_in_of(const struct spdk_bdev *bdev)
{
    return bdev && bdev->module == &g_module ? bdev->ctxt : NULL;
}

struct params {
    char *name;
    uint64_t blocks;
    uint32_t block_size;
    bool read_only;
};

static void reply(void *request, int rc)
{
    if (rc < 0)
        rpc_fail(request, rc, "The stand-in: %s", spdk_strerror(-rc));
    else
        spdk_jsonrpc_send_bool_response(request, true);
}

/* Takes the name. */
static int create(struct stand_in *stand_in, struct params *p)
{
    struct spdk_bdev *bdev = &stand_in->bdev;

    bdev->name = p->name;
    p->name = NULL;
    bdev->product_name = "Stand-in";
    /* Not the image's: a reactor changes its channel only if the bdev's UUID changes. */
    spdk_uuid_generate(&bdev->uuid);
    bdev->blocklen = p->block_size;
    bdev->blockcnt = p->blocks;
    bdev->module = &g_module;
    bdev->fn_table = &FUNCTIONS;
    bdev->ctxt = stand_in;
    stand_in->read_only = p->read_only;
    spdk_io_device_register(stand_in, create_channel, destroy_channel, sizeof(struct channel), bdev->name);
    int rc = spdk_bdev_register(bdev);
    if (rc < 0)
        destruct(stand_in);
    return rc;
}

static void rpc_create(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct params, name, spdk_json_decode_string),
        RPC_REQUIRED(struct params, blocks, spdk_json_decode_uint64),
        RPC_REQUIRED(struct params, block_size, spdk_json_decode_uint32),
        RPC_REQUIRED(struct params, read_only, spdk_json_decode_bool),
    };
    struct params p = {0};
    struct stand_in *stand_in;

    if (rpc_decode(request, params, decoders, &p) && (stand_in = rpc_alloc(request, sizeof(*stand_in))))
        reply(request, create(stand_in, &p));
    free(p.name);
}
SPDK_RPC_REGISTER("gateway_stand_in_create", rpc_create, SPDK_RPC_RUNTIME)

static void rpc_delete(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct params, name, spdk_json_decode_string),
    };
    struct params p = {0};
    int rc;

    if (rpc_decode(request, params, decoders, &p) &&
        (rc = spdk_bdev_unregister_by_name(p.name, &g_module, reply, request)) < 0)
        reply(request, rc);
    free(p.name);
}
SPDK_RPC_REGISTER("gateway_stand_in_delete", rpc_delete, SPDK_RPC_RUNTIME)
