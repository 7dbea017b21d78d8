/* Taking an image over from another gateway, and handing it back. */
#include "bdev/io.h"

#include "bdev/lease.h"
#include "util/rpc.h"

#define IMAGE_LOCK "rbd_lock"

struct handover {
    struct job job;
    struct rbd_drain drain;
    struct rbd_image *image;
    struct spdk_json_val *fenced;
    struct reservation_record reservations;
};

static bool is_fenced(struct spdk_json_val *fenced, const char *address)
{
    /* Ceph lists a lock's holder with a protocol in front, which a client's own address lacks. */
    if (strncmp(address, "v1:", 3) == 0 || strncmp(address, "v2:", 3) == 0)
        address += 3;
    for (struct spdk_json_val *value = spdk_json_array_first(fenced); value; value = spdk_json_next(value)) {
        if (spdk_json_strequal(value, address))
            return true;
    }
    return false;
}

/* Left to librbd, each image would blocklist the dead holder again, or wait for its watch to time out. */
static int break_fenced_locks(struct rbd_image *image, struct spdk_json_val *fenced)
{
    char tag[256], clients[2048], cookies[2048], addresses[4096];
    size_t tag_size = sizeof(tag), clients_size = sizeof(clients), cookies_size = sizeof(cookies),
           addresses_size = sizeof(addresses);
    const char *client = clients, *cookie = cookies, *address = addresses;
    int exclusive;

    if (!fenced || !spdk_json_array_first(fenced))
        return 0;
    ssize_t count = rados_list_lockers(image->pool, image->header_object, IMAGE_LOCK, &exclusive, tag, &tag_size,
                                       clients, &clients_size, cookies, &cookies_size, addresses, &addresses_size);
    for (ssize_t i = 0; i < count; i++) {
        if (is_fenced(fenced, address)) {
            int rc = rados_break_lock(image->pool, image->header_object, IMAGE_LOCK, client, cookie);
            if (rc < 0 && rc != -ENOENT)
                return rc;
        }
        client += strlen(client) + 1;
        cookie += strlen(cookie) + 1;
        address += strlen(address) + 1;
    }
    return spdk_min(count, 0);
}

static int lock_for_good(struct rbd_image *image, struct job *job)
{
    uint64_t features;
    int rc = rbd_get_features(image->handle, &features);

    if (rc == 0 && !(features & RBD_FEATURE_EXCLUSIVE_LOCK))
        return job_fail(job, -EOPNOTSUPP, "Image %s lacks the exclusive-lock feature", image->spec.rbd_name);
    if (rc == 0)
        rc = exit_if_fenced(rbd_lock_acquire(image->handle, RBD_LOCK_MODE_EXCLUSIVE));
    /* EROFS is how librbd reports a holder that refuses. */
    return rc < 0 ? job_fail(job, rc == -EROFS ? -EBUSY : rc, "Cannot lock image %s", image->spec.rbd_name) : 0;
}

static int take_over(struct job *job)
{
    struct handover *handover = SPDK_CONTAINEROF(job, struct handover, job);
    struct rbd_image *image = handover->image;
    int rc = exit_if_fenced(break_fenced_locks(image, handover->fenced));

    if (rc < 0)
        return job_fail(job, rc, "Cannot break the old lock on image %s", image->spec.rbd_name);
    if (image->cache_forced && (rc = exit_if_fenced(rbd_invalidate_cache(image->handle))) < 0)
        return job_fail(job, rc, "Cannot drop the cache of image %s", image->spec.rbd_name);
    if ((rc = reservations_load(image, &handover->reservations, job)) < 0)
        return rc;
    return image->spec.exclusive ? lock_for_good(image, job) : 0;
}

static void end_handover(struct job *job)
{
    struct handover *handover = SPDK_CONTAINEROF(job, struct handover, job);

    job_reply(job);
    rbd_image_put(handover->image);
    free(handover);
}

static void open_gate(struct job *job)
{
    struct rbd_image *image = SPDK_CONTAINEROF(job, struct handover, job)->image;

    if (job->rc < 0)
        image->serving = false;
    rbd_image_release(image);
    end_handover(job);
}

static void taken_over(struct job *job)
{
    struct handover *handover = SPDK_CONTAINEROF(job, struct handover, job);

    if (job->rc < 0)
        open_gate(job);
    else
        reservations_enforce(handover->image, &handover->reservations, job, open_gate);
}

static struct handover *begin_handover(struct rbd_image *image, struct spdk_jsonrpc_request *request)
{
    struct handover *handover = rpc_alloc(request, sizeof(*handover));

    if (handover) {
        rbd_image_get(image);
        handover->image = image;
        handover->job.cpus = image->client->cpus;
        handover->job.request = request;
    }
    return handover;
}

void rbd_image_serve(struct rbd_image *image, struct spdk_json_val *fenced, struct spdk_jsonrpc_request *request)
{
    if (image->serving) {
        spdk_jsonrpc_send_bool_response(request, true);
        return;
    }
    struct handover *handover = begin_handover(image, request);
    if (!handover)
        return;
    rbd_image_hold(image);
    direct_serve(image);
    image->serving = true;
    handover->fenced = fenced;
    handover->job.run = take_over;
    handover->job.done = taken_over;
    job_start(&handover->job);
}

static int release_lock(struct job *job)
{
    struct rbd_image *image = SPDK_CONTAINEROF(job, struct handover, job)->image;

    reservations_settle(image);
    int rc = exit_if_fenced(rbd_lock_release(image->handle));
    /* EINVAL: the image has no lock, or we do not hold it. ENOENT: it is gone. */
    if (rc < 0 && rc != -EINVAL && rc != -ENOENT)
        return job_fail(job, rc, "Cannot release the lock on image %s", image->spec.rbd_name);
    return 0;
}

static void drained(struct rbd_drain *drain)
{
    struct handover *handover = SPDK_CONTAINEROF(drain, struct handover, drain);

    direct_withdraw(handover->image, &handover->job);
}

void rbd_image_withdraw(struct rbd_image *image, struct spdk_jsonrpc_request *request)
{
    struct handover *handover = begin_handover(image, request);

    if (!handover)
        return;
    image->serving = false;
    reservations_suspend(image);
    rbd_image_readmit(image);
    handover->job.run = release_lock;
    handover->job.done = end_handover;
    handover->drain.done = drained;
    rbd_image_drain(image, &handover->drain);
}
