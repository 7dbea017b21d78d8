/* The blocking half of an image's life: opening it, checking that it is safe to serve, and closing it. */
#include "bdev/image.h"

#include "bdev/lease.h"
#include "util/rpc.h"

static int load_encryption(struct rbd_image *image)
{
    const struct rbd_encryption *encryption = &image->spec.encryption;
    rbd_encryption_spec_t specs[MAX_ENCRYPTION_LAYERS];
    rbd_encryption_luks1_format_options_t luks1[MAX_ENCRYPTION_LAYERS];
    rbd_encryption_luks2_format_options_t luks2[MAX_ENCRYPTION_LAYERS];

    for (size_t i = 0; i < encryption->count; i++) {
        const struct rbd_encryption_layer *layer = &encryption->layers[i];
        size_t length = strlen(layer->passphrase);

        if (layer->format == RBD_ENCRYPTION_FORMAT_LUKS1) {
            luks1[i] = (typeof(luks1[i])){.passphrase = layer->passphrase, .passphrase_size = length};
            specs[i] = (rbd_encryption_spec_t){layer->format, &luks1[i], sizeof(luks1[i])};
        } else {
            luks2[i] = (typeof(luks2[i])){.passphrase = layer->passphrase, .passphrase_size = length};
            specs[i] = (rbd_encryption_spec_t){layer->format, &luks2[i], sizeof(luks2[i])};
        }
    }
    return encryption->count ? rbd_encryption_load2(image->handle, specs, encryption->count) : 0;
}

static bool option_is(const rbd_config_option_t *options, int count, const char *name, const char *value)
{
    for (int i = 0; i < count; i++) {
        if (strcmp(options[i].name, name) == 0)
            return strcasecmp(options[i].value, value) == 0;
    }
    return false;
}

static int check_caches(struct rbd_image *image, struct job *job)
{
    rbd_config_option_t options[256];
    int count = SPDK_COUNTOF(options);
    int rc = rbd_config_image_list(image->handle, options, &count);

    if (rc < 0)
        return job_fail(job, rc, "Cannot read the settings of image %s", image->spec.rbd_name);
    image->cache_forced = !option_is(options, count, "rbd_cache", "false");
    bool local_log = !option_is(options, count, "rbd_persistent_cache_mode", "disabled");
    rbd_config_image_list_cleanup(options, count);
    /* Not even a flush takes that cache's writes to the OSDs. */
    if (local_log)
        return job_fail(job, -ENOTSUP, "Image %s has rbd_persistent_cache_mode set, so a failover would lose writes",
                        image->spec.rbd_name);
    return 0;
}

static int read_layout(struct rbd_image *image)
{
    char id[64];
    uint64_t size;
    uint8_t old_format;
    int rc;

    if ((rc = rbd_get_old_format(image->handle, &old_format)) < 0 || (rc = rbd_get_size(image->handle, &size)) < 0 ||
        (rc = rbd_get_stripe_unit(image->handle, &image->stripe_unit)) < 0)
        return rc;
    image->size_bytes = size;
    if (old_format)
        snprintf(image->header_object, sizeof(image->header_object), "%s.rbd", image->spec.rbd_name);
    else if ((rc = rbd_get_id(image->handle, id, sizeof(id))) == 0)
        snprintf(image->header_object, sizeof(image->header_object), "rbd_header.%s", id);
    return rc;
}

static int prepare(struct rbd_image *image, struct job *job, rbd_update_callback_t on_header_change)
{
    const char *name = image->spec.rbd_name;
    int rc = check_caches(image, job);

    if (rc < 0)
        return rc;
    if ((rc = load_encryption(image)) < 0)
        return job_fail(job, rc, "Cannot unlock image %s with the given formats and passphrases", name);
    if ((rc = rbd_update_watch(image->handle, &image->watch, on_header_change, image)) < 0)
        return job_fail(job, rc, "Cannot watch image %s", name);
    if ((rc = read_layout(image)) < 0)
        job_fail(job, rc, "Cannot read the layout of image %s", name);
    else if (image->size_bytes < image->spec.block_size)
        rc = job_fail(job, -EINVAL, "Image %s is smaller than one block", name);
    if (rc < 0)
        rbd_update_unwatch(image->handle, image->watch);
    return rc;
}

int rbd_image_open(struct rbd_image *image, struct job *job, rbd_update_callback_t on_header_change)
{
    const struct rbd_image_spec *spec = &image->spec;
    int rc = spec->pool_id == POOL_BY_NAME ? rados_ioctx_create(image->client->rados, spec->pool_name, &image->pool)
                                           : rados_ioctx_create2(image->client->rados, spec->pool_id, &image->pool);

    if (rc < 0)
        return job_fail(job, exit_if_fenced(rc), "Cannot open pool %s", spec->pool_name);
    rados_ioctx_set_namespace(image->pool, spec->namespace_name);
    /* Also for a read-only namespace: rbd_open_read_only() would never learn of a resize or a flatten. */
    if (spec->image_id && spec->image_id[0])
        rc = rbd_open_by_id(image->pool, spec->image_id, &image->handle, NULL);
    else
        rc = rbd_open(image->pool, spec->rbd_name, &image->handle, NULL);
    if (rc < 0)
        job_fail(job, rc, "Cannot open image %s/%s", spec->pool_name, spec->rbd_name);
    else if ((rc = prepare(image, job, on_header_change)) < 0)
        rbd_close(image->handle);
    if (rc < 0)
        rados_ioctx_destroy(image->pool);
    else
        direct_open(image);
    return exit_if_fenced(rc);
}

void rbd_image_close(struct rbd_image *image)
{
    rbd_update_unwatch(image->handle, image->watch);
    direct_close(image);
    rbd_close(image->handle);
    rados_ioctx_destroy(image->pool);
}
