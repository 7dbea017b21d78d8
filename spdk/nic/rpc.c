/* The nic_* calls: disks, and the label at the start of an encrypted volume. */
#include "nic/disk.h"

#include "spdk/base64.h"
#include "spdk/env.h"
#include "spdk/string.h"
#include "spdk/thread.h"

#include "util/rpc.h"

#define LABEL_BYTES 512
#define LABEL_AREA_BYTES (1024 * 1024)

struct params {
    char *name, *base, *label;
    uint64_t offset_bytes;
    bool rdma, read_only;
};

static void free_params(struct params *p)
{
    free(p->name);
    free(p->base);
    free(p->label);
}

static void reply(void *request, int rc)
{
    if (rc < 0)
        rpc_fail(request, rc, "%s", spdk_strerror(-rc));
    else
        spdk_jsonrpc_send_bool_response(request, true);
}

static void rpc_create(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct params, name, spdk_json_decode_string),
        RPC_REQUIRED(struct params, base, spdk_json_decode_string),
        RPC_OPTIONAL(struct params, offset_bytes, spdk_json_decode_uint64),
        RPC_OPTIONAL(struct params, rdma, spdk_json_decode_bool),
        RPC_OPTIONAL(struct params, read_only, spdk_json_decode_bool),
    };
    struct params p = {0};

    if (rpc_decode(request, params, decoders, &p))
        reply(request, disk_create(p.name, p.base, p.offset_bytes, p.rdma, p.read_only));
    free_params(&p);
}
SPDK_RPC_REGISTER("nic_disk_create", rpc_create, SPDK_RPC_RUNTIME)

static void rpc_delete(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct params, name, spdk_json_decode_string),
    };
    struct params p = {0};
    int rc;

    if (rpc_decode(request, params, decoders, &p) && (rc = disk_delete(p.name, reply, request)) < 0)
        reply(request, rc);
    free_params(&p);
}
SPDK_RPC_REGISTER("nic_disk_delete", rpc_delete, SPDK_RPC_RUNTIME)

/* It begins and ends on the app thread. Its I/O runs on the link's, if the device has one. */
struct transfer {
    struct spdk_jsonrpc_request *request;
    struct spdk_bdev_desc *bdev;
    struct link *link;
    struct spdk_io_channel *channel;
    uint8_t *area;
    size_t size;
    bool write;
    int rc;
};

static void finish_transfer(void *arg)
{
    struct transfer *transfer = arg;

    if (transfer->rc == 0) {
        struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(transfer->request);
        char label[2 * LABEL_BYTES];

        spdk_base64_encode(label, transfer->area, LABEL_BYTES);
        spdk_json_write_object_begin(w);
        spdk_json_write_named_string(w, "label", label);
        spdk_json_write_named_bool(w, "blank", spdk_mem_all_zero(transfer->area, transfer->size));
        spdk_json_write_object_end(w);
        spdk_jsonrpc_end_result(transfer->request, w);
    } else {
        reply(transfer->request, transfer->rc);
    }
    link_put(transfer->link);
    if (transfer->bdev)
        spdk_bdev_close(transfer->bdev);
    spdk_dma_free(transfer->area);
    free(transfer);
}

static void end_io(struct transfer *transfer, int rc)
{
    if (transfer->channel)
        spdk_put_io_channel(transfer->channel);
    transfer->rc = rc;
    spdk_thread_send_msg(spdk_thread_get_app_thread(), finish_transfer, transfer);
}

static void transferred(struct spdk_bdev_io *io, bool success, void *transfer)
{
    spdk_bdev_free_io(io);
    end_io(transfer, success ? 0 : -EIO);
}

static void begin_io(void *arg)
{
    struct transfer *transfer = arg;

    if (!(transfer->channel = spdk_bdev_get_io_channel(transfer->bdev)))
        return end_io(transfer, -ENOMEM);
    int rc = (transfer->write ? spdk_bdev_write : spdk_bdev_read)(transfer->bdev, transfer->channel, transfer->area, 0,
                                                                  transfer->size, transferred, transfer);
    if (rc < 0)
        end_io(transfer, rc);
}

/* A transfer is short, and closes the device when it ends. */
static void ignore_event(enum spdk_bdev_event_type type, struct spdk_bdev *bdev, void *arg)
{
}

static int start_transfer(struct transfer *transfer, const struct params *p)
{
    int rc = spdk_bdev_open_ext(p->name, p->label != NULL, ignore_event, NULL, &transfer->bdev);
    size_t length;

    if (rc < 0)
        return rc;
    transfer->size = p->label ? spdk_bdev_desc_get_block_size(transfer->bdev) : LABEL_AREA_BYTES;
    transfer->area = spdk_dma_zmalloc(transfer->size, 0, NULL);
    transfer->write = p->label != NULL;
    if (!transfer->area)
        return -ENOMEM;
    if ((rc = link_get(spdk_bdev_desc_get_bdev(transfer->bdev), &transfer->link)) < 0)
        return rc;
    if (p->label && (spdk_base64_get_decoded_len(strlen(p->label)) > LABEL_BYTES ||
                     spdk_base64_decode(transfer->area, &length, p->label) < 0))
        return -EINVAL;
    spdk_thread_send_msg(transfer->link ? link_thread(transfer->link) : spdk_get_thread(), begin_io, transfer);
    return 0;
}

/* Reads a device's label, and whether its first MiB is blank. Given a label, in base64, writes that instead. */
static void rpc_label(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct params, name, spdk_json_decode_string),
        RPC_OPTIONAL(struct params, label, spdk_json_decode_string),
    };
    struct params p = {0};
    struct transfer *transfer;

    if (rpc_decode(request, params, decoders, &p) && (transfer = rpc_alloc(request, sizeof(*transfer)))) {
        transfer->request = request;
        int rc = start_transfer(transfer, &p);
        if (rc < 0)
            end_io(transfer, rc);
    }
    free_params(&p);
}
SPDK_RPC_REGISTER("nic_label", rpc_label, SPDK_RPC_RUNTIME)

/* ISA-L's XTS uses the AES instructions without looking. The arm64 build needs them anyway, but x86-64-v2 does not. */
static void rpc_has_aes(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
#ifdef __x86_64__
    spdk_jsonrpc_send_bool_response(request, __builtin_cpu_supports("aes"));
#else
    spdk_jsonrpc_send_bool_response(request, true);
#endif
}
SPDK_RPC_REGISTER("nic_has_aes", rpc_has_aes, SPDK_RPC_RUNTIME)
