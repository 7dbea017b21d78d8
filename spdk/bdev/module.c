#include "bdev/module.h"

#include "spdk/log.h"

#include "bdev/admission.h"
#include "bdev/command.h"
#include "bdev/copy_up.h"
#include "bdev/footprint.h"
#include "bdev/serve.h"
#include "bdev/shared_limits.h"
#include "bdev/size.h"
#include "rbd/lease.h"
#include "rbd/open.h"
#include "util/rpc.h"

#define OSD_ALLOCATION_UNIT 4096
#define PREFERRED_DEALLOCATION (64 * 1024)
#define MAX_COPY_BYTES (128 * 1024)

/* SPDK refers to this log flag, and defines it in the RBD module that we replace. */
SPDK_LOG_REGISTER_COMPONENT(reservation)

static int module_init(void)
{
    direct_init();
    return admission_init() ?: jobs_init();
}

static void module_fini(void)
{
    lease_stop();
    admission_fini();
    direct_fini();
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

void rbd_bdev_params_free(struct rbd_bdev_params *params)
{
    free(params->bdev.name);
    rbd_image_spec_free(&params->image);
}

static void free_bdev(struct rbd_bdev *rbd)
{
    if (rbd->direct)
        direct_free(rbd->direct);
    if (rbd->extension)
        g_rbd_bdev_extension->destroy(rbd->extension);
    copy_ups_free(rbd);
    shared_limits_leave(rbd);
    rbd_client_put(rbd->image.client);
    rbd_image_spec_free(&rbd->image.spec);
    free(rbd->spec.name);
    free(rbd);
}

static int close_image(struct job *job)
{
    struct rbd_bdev *rbd = SPDK_CONTAINEROF(job, struct rbd_bdev, close_job);

    if (rbd->direct)
        direct_close(rbd->direct);
    rbd_image_close(&rbd->image);
    return 0;
}

static void image_closed(struct job *job)
{
    struct rbd_bdev *rbd = SPDK_CONTAINEROF(job, struct rbd_bdev, close_job);

    if (job->rc < 0)
        return job_start(job); /* no thread was to be had */
    if (rbd->bdev.ctxt)
        spdk_bdev_destruct_done(&rbd->bdev, 0);
    free_bdev(rbd);
}

static void image_unused(struct rbd_image *image)
{
    struct rbd_bdev *rbd = SPDK_CONTAINEROF(image, struct rbd_bdev, image);

    rbd->close_job = (struct job){.run = close_image, .done = image_closed, .cpus = image->client->cpus};
    job_start(&rbd->close_job);
}

static void lanes_gone(void *lanes)
{
    struct rbd_bdev *rbd = SPDK_CONTAINEROF(lanes, struct rbd_bdev, lanes);

    if (rbd->direct)
        direct_stop(rbd->direct);
    rbd_image_put(&rbd->image);
}

static void retire(void *arg)
{
    struct rbd_bdev *rbd = arg;

    rbd->closing = true;
    lanes_close(rbd, lanes_gone);
}

static int destruct(void *rbd)
{
    spdk_thread_exec_msg(spdk_thread_get_app_thread(), retire, rbd);
    return 1; /* finishes in image_closed() */
}

static struct spdk_io_channel *get_lane(void *rbd)
{
    return spdk_get_io_channel(&((struct rbd_bdev *)rbd)->lanes);
}

static int write_driver_info(void *rbd, struct spdk_json_write_ctx *w)
{
    const struct rbd_image_spec *spec = &((struct rbd_bdev *)rbd)->image.spec;

    spdk_json_write_named_object_begin(w, "rbd");
    spdk_json_write_named_string(w, "cluster_name", spec->cluster_name);
    spdk_json_write_named_string(w, "pool_name", spec->pool_name);
    spdk_json_write_named_string(w, "namespace_name", spec->namespace_name ? spec->namespace_name : "");
    spdk_json_write_named_string(w, "rbd_name", spec->rbd_name);
    return spdk_json_write_object_end(w);
}

static const struct spdk_bdev_fn_table BDEV_FUNCTIONS = {
    .destruct = destruct,
    .submit_request = admission_submit,
    .io_type_supported = command_is_supported,
    .get_io_channel = get_lane,
    .dump_info_json = write_driver_info,
};

static void describe_bdev(struct rbd_bdev *rbd)
{
    struct spdk_bdev *bdev = &rbd->bdev;
    uint32_t block_size = rbd->spec.block_size;
    uint32_t stripe_blocks = spdk_max(rbd->image.stripe_unit / block_size, 1);

    bdev->name = rbd->spec.name;
    bdev->product_name = "Ceph Rbd Disk";
    bdev->uuid = rbd->spec.uuid;
    bdev->blocklen = block_size;
    bdev->blockcnt = rbd->image.size_bytes / block_size;
    bdev->optimal_io_boundary = stripe_blocks;
    bdev->preferred_write_granularity = spdk_min(spdk_max(OSD_ALLOCATION_UNIT / block_size, 1), stripe_blocks);
    bdev->preferred_write_alignment = bdev->preferred_write_granularity;
    bdev->preferred_unmap_granularity = spdk_min(PREFERRED_DEALLOCATION / block_size, stripe_blocks);
    bdev->preferred_unmap_alignment = bdev->preferred_unmap_granularity;
    bdev->max_copy = MAX_COPY_BYTES / block_size;
    bdev->module = &g_rbd_module;
    bdev->fn_table = &BDEV_FUNCTIONS;
    bdev->ctxt = rbd;
}

static int register_bdev(struct rbd_bdev *rbd)
{
    describe_bdev(rbd);
    if (rbd->direct)
        direct_start(rbd->direct);
    lanes_open(rbd);
    int rc = spdk_bdev_register(&rbd->bdev);
    if (rc < 0) {
        rbd->bdev.ctxt = NULL;
        retire(rbd);
    }
    return rc;
}

struct creation {
    struct job job;
    struct rbd_bdev *rbd;
    void (*done)(struct rbd_bdev *rbd, struct job *job);
};

static int open_image(struct job *job)
{
    struct rbd_bdev *rbd = SPDK_CONTAINEROF(job, struct creation, job)->rbd;
    int rc = rbd_image_open(&rbd->image, job);

    if (rc < 0)
        return rc;
    if (rbd->image.size_bytes < rbd->spec.block_size) {
        rbd_image_close(&rbd->image);
        return job_fail(job, -EINVAL, "Image %s is smaller than one block", rbd->image.spec.rbd_name);
    }
    copy_ups_open(rbd);
    footprint_open(rbd);
    rbd->direct_obstacle = "direct_path is off";
    if (rbd->spec.direct)
        rbd->direct = direct_open(&rbd->image, rbd->spec.exclusive, rbd->spec.read_only, &rbd->direct_obstacle);
    return 0;
}

static void image_opened(struct job *job)
{
    struct creation *creation = SPDK_CONTAINEROF(job, struct creation, job);
    struct rbd_bdev *rbd = creation->rbd;

    if (job->rc < 0)
        free_bdev(rbd);
    else if ((job->rc = register_bdev(rbd)) < 0)
        job_fail(job, job->rc, "Cannot register a bdev with this name and UUID");
    else
        size_follow(rbd);
    creation->done(job->rc < 0 ? NULL : rbd, job);
    free(creation);
}

static struct rbd_bdev *allocate_bdev(void)
{
    struct rbd_bdev *rbd = aligned_alloc(_Alignof(struct rbd_bdev), sizeof(*rbd));

    if (!rbd)
        return NULL;
    memset(rbd, 0, sizeof(*rbd));
    order_init(&rbd->admission.order);
    if (g_rbd_bdev_extension && !(rbd->extension = g_rbd_bdev_extension->create())) {
        free(rbd);
        return NULL;
    }
    return rbd;
}

void rbd_bdev_create(struct rbd_bdev_params *params, struct spdk_jsonrpc_request *request,
                     void (*done)(struct rbd_bdev *rbd, struct job *job))
{
    struct rbd_client *client = rbd_client_get(params->image.cluster_name);
    struct creation *creation = client ? malloc(sizeof(*creation)) : NULL;
    struct rbd_bdev *rbd = creation ? allocate_bdev() : NULL;

    if (!rbd) {
        if (client) {
            rpc_fail(request, -ENOMEM, "Out of memory");
            rbd_client_put(client);
        } else {
            rpc_fail(request, -ENODEV, "No Ceph client %s", params->image.cluster_name);
        }
        free(creation);
        return rbd_bdev_params_free(params);
    }
    rbd->spec = params->bdev;
    rbd->image = (struct rbd_image){.spec = params->image, .client = client, .unused = image_unused, .users = 1};
    size_init(rbd, params->auto_resize);
    *creation = (struct creation){{open_image, image_opened, client->cpus, request}, rbd, done};
    job_start(&creation->job);
}
