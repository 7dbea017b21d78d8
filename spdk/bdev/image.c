/* The bdev module: an image's registration, size and removal. */
#include "bdev/image.h"

#include "spdk/log.h"

#include "bdev/io.h"
#include "bdev/lease.h"
#include "util/rpc.h"

#define OSD_ALLOCATION_UNIT 4096
#define PREFERRED_DEALLOCATION (64 * 1024)
#define MAX_COPY_BYTES (128 * 1024)

struct image_job {
    struct job job;
    struct rbd_image *image;
    bool grow;
};

static int module_init(void)
{
    rbd_io_init();
    return jobs_init();
}

static void module_fini(void)
{
    lease_stop();
    rbd_io_fini();
    jobs_fini();
}

static int io_context_size(void)
{
    return sizeof(struct rbd_io);
}

struct spdk_bdev_module g_rbd_module = {
    .name = "rbd",
    .module_init = module_init,
    .module_fini = module_fini,
    .get_ctx_size = io_context_size,
};
SPDK_BDEV_MODULE_REGISTER(rbd, &g_rbd_module)

struct rbd_image *rbd_image_of(struct spdk_bdev *bdev)
{
    return bdev && bdev->module == &g_rbd_module ? bdev->ctxt : NULL;
}

static void wipe_passphrases(struct rbd_encryption *encryption)
{
    for (size_t i = 0; i < MAX_ENCRYPTION_LAYERS; i++) {
        free_secret(encryption->layers[i].passphrase);
        encryption->layers[i].passphrase = NULL;
    }
}

void rbd_image_spec_free(struct rbd_image_spec *spec)
{
    free(spec->name);
    free(spec->cluster_name);
    free(spec->pool_name);
    free(spec->namespace_name);
    free(spec->rbd_name);
    free(spec->image_id);
    wipe_passphrases(&spec->encryption);
}

static void free_image(struct rbd_image *image)
{
    rbd_client_put(image->client);
    rbd_image_spec_free(&image->spec);
    free(image);
}

static int close_image(struct job *job)
{
    rbd_image_close(SPDK_CONTAINEROF(job, struct rbd_image, close_job));
    return 0;
}

static void image_closed(struct job *job)
{
    struct rbd_image *image = SPDK_CONTAINEROF(job, struct rbd_image, close_job);

    if (job->rc < 0) {
        job_start(job); /* no thread was to be had */
        return;
    }
    if (image->bdev.ctxt)
        spdk_bdev_destruct_done(&image->bdev, 0);
    free_image(image);
}

void rbd_image_get(struct rbd_image *image)
{
    image->users++;
}

void rbd_image_put(struct rbd_image *image)
{
    if (--image->users > 0)
        return;
    image->close_job = (struct job){.run = close_image, .done = image_closed, .cpus = image->client->cpus};
    job_start(&image->close_job);
}

static void lanes_gone(void *lanes)
{
    rbd_image_put(SPDK_CONTAINEROF(lanes, struct rbd_image, lanes));
}

static void retire(void *arg)
{
    struct rbd_image *image = arg;

    image->closing = true;
    direct_settle(image);
    spdk_io_device_unregister(&image->lanes, lanes_gone);
}

static int destruct(void *image)
{
    spdk_thread_exec_msg(spdk_thread_get_app_thread(), retire, image);
    return 1; /* finishes in image_closed() */
}

static int read_size(struct rbd_image *image, struct job *job)
{
    uint64_t size;
    int rc = exit_if_fenced(rbd_get_size(image->handle, &size));

    if (rc < 0)
        return job_fail(job, rc, "Cannot read the header of image %s/%s", image->spec.pool_name, image->spec.rbd_name);
    image->size_bytes = size;
    return 0;
}

static void adopt_size(struct rbd_image *image, const struct job *job, bool grow)
{
    uint64_t blocks = image->size_bytes / image->bdev.blocklen;

    if (image->closing)
        return;
    /* librbd would go on answering reads of a removed image or pool, with zeros. */
    if (job->rc == -ENOENT && !image->faulty) {
        SPDK_ERRLOG("%s\n", job->message);
        snprintf(image->error, sizeof(image->error), "%.*s", (int)sizeof(image->error) - 1, job->message);
        image->faulty = true;
    }
    if (grow && blocks > image->bdev.blockcnt)
        spdk_bdev_notify_blockcnt_change(&image->bdev, blocks);
}

static int read_header(struct job *job)
{
    return read_size(SPDK_CONTAINEROF(job, struct rbd_image, header_job), job);
}

static void header_read(struct job *job);

static void follow_header(struct rbd_image *image)
{
    if (!image->header_stale || image->reading_header || image->closing || !image->bdev.ctxt)
        return;
    image->header_stale = false;
    image->reading_header = true;
    rbd_image_get(image);
    image->header_job = (struct job){.run = read_header, .done = header_read, .cpus = image->client->cpus};
    job_start(&image->header_job);
}

static void header_read(struct job *job)
{
    struct rbd_image *image = SPDK_CONTAINEROF(job, struct rbd_image, header_job);

    image->reading_header = false;
    adopt_size(image, job, image->spec.auto_resize);
    follow_header(image);
    rbd_image_put(image);
}

static void header_changed(struct letter *letter)
{
    struct rbd_image *image = SPDK_CONTAINEROF(letter, struct rbd_image, header_changed);

    image->header_change_posted = false;
    image->header_stale = true;
    follow_header(image);
}

/* On a thread of librbd's. Closing the image waits for this call, so the letter arrives before the image is freed. */
static void on_header_change(void *arg)
{
    struct rbd_image *image = arg;

    if (!atomic_exchange(&image->header_change_posted, true))
        post_to_app_thread(&image->header_changed);
    direct_header_changed(image);
}

void rbd_image_write_info(struct rbd_image *image, struct spdk_json_write_ctx *w)
{
    uint64_t bdev_bytes = image->bdev.blockcnt * image->bdev.blocklen;
    struct rbd_counters counters;
    bool direct;
    const char *direct_reason = direct_describe(image, &direct);

    rbd_image_read_counters(image, &counters);
    spdk_json_write_object_begin(w);
    spdk_json_write_named_string(w, "name", image->spec.name);
    spdk_json_write_named_uint64(w, "size", bdev_bytes);
    spdk_json_write_named_uint64(w, "image_size", image->size_bytes);
    spdk_json_write_named_bool(w, "shrunk", image->size_bytes < bdev_bytes);
    spdk_json_write_named_bool(w, "serving", image->serving);
    spdk_json_write_named_string(w, "error", image->error);
    spdk_json_write_named_bool(w, "direct", direct);
    spdk_json_write_named_string(w, "direct_reason", direct_reason);
    spdk_json_write_named_uint64(w, "direct_ios", counters.direct_ios);
    spdk_json_write_named_uint64(w, "librbd_ios", counters.librbd_ios);
    spdk_json_write_object_end(w);
}

static void reply_with_info(struct image_job *call)
{
    if (call->job.rc < 0) {
        job_reply(&call->job);
    } else {
        struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(call->job.request);

        rbd_image_write_info(call->image, w);
        spdk_jsonrpc_end_result(call->job.request, w);
    }
    free(call);
}

static int refresh_image(struct job *job)
{
    return read_size(SPDK_CONTAINEROF(job, struct image_job, job)->image, job);
}

static void image_refreshed(struct job *job)
{
    struct image_job *call = SPDK_CONTAINEROF(job, struct image_job, job);
    struct rbd_image *image = call->image;

    adopt_size(image, job, call->grow || image->spec.auto_resize);
    reply_with_info(call);
    rbd_image_put(image);
}

void rbd_image_refresh(struct rbd_image *image, bool grow, struct spdk_jsonrpc_request *request)
{
    struct image_job *call = rpc_alloc(request, sizeof(*call));

    if (!call)
        return;
    rbd_image_get(image);
    call->image = image;
    call->grow = grow;
    call->job =
        (struct job){.run = refresh_image, .done = image_refreshed, .cpus = image->client->cpus, .request = request};
    job_start(&call->job);
}

static struct spdk_io_channel *get_lane(void *context)
{
    return spdk_get_io_channel(&((struct rbd_image *)context)->lanes);
}

static int write_driver_info(void *context, struct spdk_json_write_ctx *w)
{
    const struct rbd_image_spec *spec = &((struct rbd_image *)context)->spec;

    spdk_json_write_named_object_begin(w, "rbd");
    spdk_json_write_named_string(w, "cluster_name", spec->cluster_name);
    spdk_json_write_named_string(w, "pool_name", spec->pool_name);
    spdk_json_write_named_string(w, "namespace_name", spec->namespace_name ? spec->namespace_name : "");
    spdk_json_write_named_string(w, "rbd_name", spec->rbd_name);
    return spdk_json_write_object_end(w);
}

static const struct spdk_bdev_fn_table BDEV_FUNCTIONS = {
    .destruct = destruct,
    .submit_request = rbd_io_submit,
    .io_type_supported = rbd_io_type_supported,
    .get_io_channel = get_lane,
    .dump_info_json = write_driver_info,
};

static int register_bdev(struct rbd_image *image)
{
    struct spdk_bdev *bdev = &image->bdev;
    uint32_t block_size = image->spec.block_size;
    uint32_t stripe_blocks = spdk_max(image->stripe_unit / block_size, 1);

    bdev->name = image->spec.name;
    bdev->product_name = "Ceph Rbd Disk";
    bdev->uuid = image->spec.uuid;
    bdev->blocklen = block_size;
    bdev->blockcnt = image->size_bytes / block_size;
    bdev->optimal_io_boundary = stripe_blocks;
    bdev->preferred_write_granularity = spdk_min(spdk_max(OSD_ALLOCATION_UNIT / block_size, 1), stripe_blocks);
    bdev->preferred_write_alignment = bdev->preferred_write_granularity;
    bdev->preferred_unmap_granularity = spdk_min(PREFERRED_DEALLOCATION / block_size, stripe_blocks);
    bdev->preferred_unmap_alignment = bdev->preferred_unmap_granularity;
    bdev->max_copy = MAX_COPY_BYTES / block_size;
    bdev->module = &g_rbd_module;
    bdev->fn_table = &BDEV_FUNCTIONS;
    bdev->ctxt = image;
    rbd_image_register_lanes(image);
    int rc = spdk_bdev_register(bdev);
    if (rc < 0) {
        bdev->ctxt = NULL;
        retire(image);
    } else {
        direct_settle(image);
    }
    return rc;
}

static int open_image(struct job *job)
{
    return rbd_image_open(SPDK_CONTAINEROF(job, struct image_job, job)->image, job, on_header_change);
}

static void image_opened(struct job *job)
{
    struct image_job *call = SPDK_CONTAINEROF(job, struct image_job, job);
    struct rbd_image *image = call->image;

    wipe_passphrases(&image->spec.encryption);
    if (job->rc < 0)
        free_image(image);
    else if ((job->rc = register_bdev(image)) < 0)
        job_fail(job, job->rc, "Cannot register a bdev with this name and UUID");
    else
        follow_header(image);
    reply_with_info(call);
}

void rbd_image_create(struct rbd_image_spec *spec, struct spdk_jsonrpc_request *request)
{
    struct image_job *call = rpc_alloc(request, sizeof(*call));
    struct rbd_image *image = call ? rpc_alloc(request, sizeof(*image)) : NULL;

    if (image && !(image->client = rbd_client_get(spec->cluster_name)))
        rpc_fail(request, -ENODEV, "No Ceph client %s", spec->cluster_name);
    if (!image || !image->client) {
        rbd_image_spec_free(spec);
        free(image);
        free(call);
        return;
    }
    image->spec = *spec;
    image->users = 1;
    pthread_mutex_init(&image->reservations.store_lock, NULL);
    image->header_changed.deliver = header_changed;
    call->image = image;
    call->job = (struct job){.run = open_image, .done = image_opened, .cpus = image->client->cpus, .request = request};
    job_start(&call->job);
}
