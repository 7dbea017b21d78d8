#include "rbd/handover.h"

#include "rbd/fenced.h"
#include "rbd/watch.h"

#define IMAGE_LOCK "rbd_lock"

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

int rbd_image_lock_for_good(struct rbd_image *image, struct job *job)
{
    uint64_t features;
    int rc = rbd_get_features(image->handle, &features);

    if (rc == 0 && !(features & RBD_FEATURE_EXCLUSIVE_LOCK))
        return job_fail(job, -EOPNOTSUPP, "Image %s lacks the exclusive-lock feature", image->spec.rbd_name);
    image->locked_for_good = true;
    if (rc == 0)
        rc = exit_if_fenced(rbd_lock_acquire(image->io_handle, RBD_LOCK_MODE_EXCLUSIVE));
    /* EROFS is how librbd reports a holder that refuses. */
    return rc < 0 ? job_fail(job, rc == -EROFS ? -EBUSY : rc, "Cannot lock image %s", image->spec.rbd_name) : 0;
}

int rbd_image_take_over(struct rbd_image *image, struct spdk_json_val *fenced, struct job *job)
{
    int rc = exit_if_fenced(break_fenced_locks(image, fenced));

    if (rc < 0)
        return job_fail(job, rc, "Cannot break the old lock on image %s", image->spec.rbd_name);
    header_allow_restarts(image);
    if (image->cache_forced && (rc = exit_if_fenced(rbd_invalidate_cache(image->handle))) < 0)
        return job_fail(job, rc, "Cannot drop the cache of image %s", image->spec.rbd_name);
    return 0;
}

rbd_image_t rbd_image_lock_holder(struct rbd_image *image)
{
    rbd_image_t holder = image->io_handle;

    if (holder != image->handle)
        exit_if_fenced(rbd_lock_release(image->handle));
    return holder;
}

int rbd_image_release_lock(struct rbd_image *image, struct job *job)
{
    int rc = exit_if_fenced(rbd_lock_release(rbd_image_lock_holder(image)));

    /* EINVAL: the image has no lock, or we do not hold it. ENOENT: it is gone. */
    if (rc < 0 && rc != -EINVAL && rc != -ENOENT)
        return job_fail(job, rc, "Cannot release the lock on image %s", image->spec.rbd_name);
    return 0;
}
