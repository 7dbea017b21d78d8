/* A disk's life, and how it follows its base. */
#include "nic/disk.h"

#include "spdk/json.h"
#include "spdk/log.h"
#include "spdk/thread.h"

#define SEARCH_PERIOD_US 20000

static int init_module(void)
{
    return 0;
}

static int io_size(void)
{
    return sizeof(struct disk_io);
}

static struct spdk_bdev_module g_module = {.name = "nic_disk", .module_init = init_module, .get_ctx_size = io_size};
SPDK_BDEV_MODULE_REGISTER(nic_disk, &g_module)

static void put_channel(void *channel)
{
    spdk_put_io_channel(channel);
}

/* No I/O may be using it. */
static void close_base(struct disk *disk, struct spdk_bdev_desc *base)
{
    if (disk->link_channel)
        spdk_thread_send_msg(link_thread(disk->link), put_channel, disk->link_channel);
    disk->link_channel = NULL;
    link_put(disk->link);
    disk->link = NULL;
    spdk_bdev_close(base);
}

static void free_disk(void *arg)
{
    struct disk *disk = arg;

    if (disk->base)
        close_base(disk, disk->base);
    if (disk->destructed)
        spdk_bdev_destruct_done(&disk->bdev, 0);
    free(disk->bdev.name);
    free(disk->base_name);
    free(disk);
}

static void follow_size(struct disk *disk, struct spdk_bdev *base)
{
    if (!disk->destructed && base->blockcnt > disk->offset_blocks + disk->bdev.blockcnt)
        spdk_bdev_notify_blockcnt_change(&disk->bdev, base->blockcnt - disk->offset_blocks);
}

static void on_base_event(enum spdk_bdev_event_type type, struct spdk_bdev *base, void *arg);

static int open_base(struct disk *disk, struct spdk_bdev_desc **base)
{
    int rc = spdk_bdev_open_ext(disk->base_name, true, on_base_event, disk, base);

    if (rc < 0)
        return rc;
    rc = spdk_bdev_module_claim_bdev_desc(*base, SPDK_BDEV_CLAIM_READ_MANY_WRITE_ONE, NULL, &g_module);
    if (rc == 0)
        rc = link_get(spdk_bdev_desc_get_bdev(*base), &disk->link);
    if (rc < 0)
        spdk_bdev_close(*base);
    return rc;
}

static int search_for_base(void *arg)
{
    struct disk *disk = arg;
    struct spdk_bdev *found = spdk_bdev_get_by_name(disk->base_name);
    struct spdk_bdev_desc *base;

    if (!found || found->blocklen != disk->bdev.blocklen || open_base(disk, &base) < 0)
        return SPDK_POLLER_IDLE;
    spdk_poller_unregister(&disk->search);
    disk->base = base;
    follow_size(disk, found);
    return SPDK_POLLER_BUSY;
}

static void base_released(struct spdk_io_channel_iter *iteration, int status)
{
    struct disk *disk = spdk_io_channel_iter_get_io_device(iteration);

    close_base(disk, disk->departing);
    disk->departing = NULL;
    if (disk->destructed)
        spdk_io_device_unregister(disk, free_disk);
    else
        disk->search = SPDK_POLLER_REGISTER(search_for_base, disk, SEARCH_PERIOD_US);
}

static void on_base_event(enum spdk_bdev_event_type type, struct spdk_bdev *base, void *arg)
{
    struct disk *disk = arg;

    if (type == SPDK_BDEV_EVENT_RESIZE) {
        follow_size(disk, base);
    } else if (type == SPDK_BDEV_EVENT_REMOVE && !disk->destructed) {
        disk->departing = atomic_exchange(&disk->base, NULL);
        spdk_for_each_channel(disk, disk_release_base, NULL, base_released);
    }
}

static int destruct(void *arg)
{
    struct disk *disk = arg;

    disk->destructed = true;
    spdk_poller_unregister(&disk->search);
    if (!disk->departing)
        spdk_io_device_unregister(disk, free_disk);
    return 1;
}

static bool supports(void *arg, enum spdk_bdev_io_type type)
{
    return type == SPDK_BDEV_IO_TYPE_READ || type == SPDK_BDEV_IO_TYPE_WRITE || type == SPDK_BDEV_IO_TYPE_FLUSH ||
           type == SPDK_BDEV_IO_TYPE_UNMAP || type == SPDK_BDEV_IO_TYPE_WRITE_ZEROES;
}

static int describe(void *arg, struct spdk_json_write_ctx *w)
{
    struct disk *disk = arg;

    spdk_json_write_named_bool(w, "read_only", disk->read_only);
    spdk_json_write_named_bool(w, "busy", disk->busy_channels > 0);
    return spdk_json_write_named_uint32(w, "waiting_ios", disk->waiting_ios);
}

static const struct spdk_bdev_fn_table FUNCTIONS = {
    .destruct = destruct,
    .submit_request = disk_submit,
    .io_type_supported = supports,
    .get_io_channel = spdk_get_io_channel,
    .dump_info_json = describe,
};

static int create_channel(void *disk, void *arg)
{
    struct disk_channel *channel = arg;

    channel->disk = disk;
    STAILQ_INIT(&channel->waiting);
    STAILQ_INIT(&channel->over_share);
    channel->answers = mailbox_open();
    return channel->answers ? 0 : -ENOMEM;
}

static void destroy_channel(void *disk, void *arg)
{
    struct disk_channel *channel = arg;

    spdk_poller_unregister(&channel->retry);
    mailbox_close(channel->answers);
    if (channel->base)
        spdk_put_io_channel(channel->base);
}

static int take_after(struct disk *disk, struct spdk_bdev *base, uint64_t offset_bytes)
{
    const char *kind = spdk_bdev_get_module_name(base);

    disk->offset_blocks = offset_bytes / base->blocklen;
    if (offset_bytes % base->blocklen || disk->offset_blocks >= base->blockcnt)
        return -ENOSPC;
    /* SPDK's AES-XTS starts afresh where a buffer ends inside a block, which garbles that block. */
    disk->needs_whole_blocks = strcmp(kind, "crypto") == 0;
    /* A host may change a page while it is being written, and Ceph's messages carry a checksum. */
    disk->needs_stable_writes = strcmp(kind, "rbd") == 0;
    disk->bdev.product_name = "Ceph volume";
    disk->bdev.blocklen = base->blocklen;
    disk->bdev.blockcnt = base->blockcnt - disk->offset_blocks;
    disk->bdev.write_cache = base->write_cache;
    disk->bdev.module = &g_module;
    disk->bdev.fn_table = &FUNCTIONS;
    disk->bdev.ctxt = disk;
    return 0;
}

int disk_create(const char *name, const char *base_name, uint64_t offset_bytes, bool rdma, bool read_only)
{
    struct disk *disk = calloc(1, sizeof(*disk));
    struct spdk_bdev_desc *base;

    if (!disk)
        return -ENOMEM;
    spdk_io_device_register(disk, create_channel, destroy_channel, sizeof(struct disk_channel), name);
    disk->bdev.name = strdup(name);
    disk->base_name = strdup(base_name);
    disk->base_uses_rdma = rdma;
    disk->read_only = read_only;
    int rc = disk->bdev.name && disk->base_name ? open_base(disk, &base) : -ENOMEM;
    if (rc == 0) {
        disk->base = base;
        rc = take_after(disk, spdk_bdev_desc_get_bdev(base), offset_bytes);
    }
    if (rc == 0)
        rc = spdk_bdev_register(&disk->bdev);
    if (rc < 0)
        spdk_io_device_unregister(disk, free_disk);
    return rc;
}

int disk_delete(const char *name, spdk_bdev_unregister_cb done, void *arg)
{
    struct spdk_bdev *bdev = spdk_bdev_get_by_name(name);

    if (!bdev || bdev->module != &g_module)
        return -ENODEV;
    SPDK_CONTAINEROF(bdev, struct disk, bdev)->closing = true;
    return spdk_bdev_unregister_by_name(name, &g_module, done, arg);
}

bool disk_is_read_only(const struct spdk_bdev *bdev)
{
    return bdev->module == &g_module && ((const struct disk *)bdev->ctxt)->read_only;
}
