#include "rbd/open.h"

#include "msgr/wire.h"
#include "rbd/fenced.h"
#include "rbd/line.h"
#include "rbd/presence.h"
#include "rbd/unlock.h"
#include "rbd/watch.h"
#include "util/rpc.h"

#define NO_UPDATE_WATCH UINT64_MAX

static void wipe_passphrases(struct rbd_encryption *encryption)
{
    for (size_t i = 0; i < MAX_ENCRYPTION_LAYERS; i++) {
        free_secret(encryption->layers[i].passphrase);
        encryption->layers[i].passphrase = NULL;
    }
}

void rbd_image_spec_free(struct rbd_image_spec *spec)
{
    free(spec->cluster_name);
    free(spec->pool_name);
    free(spec->namespace_name);
    free(spec->rbd_name);
    free(spec->image_id);
    wipe_passphrases(&spec->encryption);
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

/* Besides the one that every import has. */
static bool migrates_snapshots(rbd_image_t handle)
{
    rbd_snap_info_t end;
    int entries = 1; /* becomes their number, plus one for the list's end */
    uint64_t features;

    if (rbd_get_features(handle, &features) == 0 && !(features & RBD_FEATURE_MIGRATING))
        return false;
    return rbd_snap_list(handle, &end, &entries) < 0 && entries != 2;
}

static int read_layout(struct rbd_image *image)
{
    uint64_t overlap;
    uint8_t old_format;
    int rc;

    if ((rc = rbd_get_old_format(image->handle, &old_format)) < 0 ||
        (rc = rbd_get_stripe_unit(image->handle, &image->stripe_unit)) < 0 ||
        (rc = rbd_get_overlap(image->handle, &overlap)) < 0)
        return rc;
    image->is_clone = overlap > 0;
    image->migrates_snapshots = image->is_clone && migrates_snapshots(image->handle);
    if (old_format)
        snprintf(image->header_object, sizeof(image->header_object), "%s.rbd", image->spec.rbd_name);
    else if ((rc = rbd_get_id(image->handle, image->id, sizeof(image->id))) == 0)
        snprintf(image->header_object, sizeof(image->header_object), "rbd_header.%s", image->id);
    return rc;
}

static void on_update(void *arg)
{
    struct rbd_image *image = arg;

    image->header_changed(image);
}

static int prepare(struct rbd_image *image, struct lineage *lineage, struct job *job)
{
    const char *name = image->spec.rbd_name;
    int rc;

    if ((rc = rbd_image_unlock(image)) < 0)
        return job_fail(job, rc, "Cannot unlock image %s with the given formats and passphrases", name);
    if ((rc = rbd_update_watch(image->handle, &image->update_watch, on_update, image)) < 0)
        return job_fail(job, rc, "Cannot watch image %s", name);
    if ((rc = rbd_image_read_size(image, job)) < 0)
        return rc;
    if ((rc = read_layout(image)) < 0)
        return job_fail(job, rc, "Cannot read the layout of image %s", name);
    if ((rc = header_watch_create(image)) < 0 || (rc = presence_create(image, lineage)) < 0)
        return job_fail(job, rc, "Cannot open the pools of image %s", name);
    return 0;
}

/* Leaves the ID empty for an image in the old format, and for none at all. */
static void find_id(struct rbd_image *image)
{
    const struct rbd_image_spec *spec = &image->spec;
    char object[PATH_MAX], encoded[4 + sizeof(image->id) - 1];
    uint32_t length;

    if (spec->image_id && spec->image_id[0]) {
        snprintf(image->id, sizeof(image->id), "%s", spec->image_id);
        return;
    }
    snprintf(object, sizeof(object), "rbd_id.%s", spec->rbd_name);
    int read = rados_read(image->pool, object, encoded, sizeof(encoded), 0);
    const uint8_t *id = get_blob(&(struct reader){(uint8_t *)encoded, spdk_max(read, 0)}, &length);
    if (id)
        memcpy(image->id, id, length);
}

static int open_librbd_handle(struct rbd_image *image, bool full_try, rbd_image_t *handle)
{
    rados_ioctx_t pool;
    int rc = rados_ioctx_create2(image->client->rados, rados_ioctx_get_id(image->pool), &pool);

    if (rc < 0)
        return rc;
    rados_ioctx_set_namespace(pool, image->spec.namespace_name);
    if (full_try)
        rados_set_pool_full_try(pool);
    /* Also for a read-only namespace: an image that is opened read-only never learns of a resize or a flatten. */
    if (image->id[0])
        rc = rbd_open_by_id(pool, image->id, handle, NULL);
    else
        rc = rbd_open(pool, image->spec.rbd_name, handle, NULL);
    rados_ioctx_destroy(pool); /* librbd has made its own copy */
    if (rc == 0)
        line_guard(image, *handle);
    return rc;
}

static int open_in_librbd(struct rbd_image *image, bool full_try, struct job *job)
{
    int rc = open_librbd_handle(image, full_try, &image->handle);

    if (rc < 0)
        return job_fail(job, rc, "Cannot open image %s/%s", image->spec.pool_name, image->spec.rbd_name);
    image->io_handle = image->handle;
    image->full_try = full_try;
    if ((rc = check_caches(image, job)) < 0)
        rbd_close(image->handle);
    return rc;
}

/*
 * A refused write leaves a gap in a journal, and half an object in a migration. A cache reports it to whoever flushes
 * next, and may write it later. An encrypted clone has no safe way to copy up: see copy_up() in engine.c.
 */
static bool survives_refusals(const struct rbd_image *image)
{
    uint64_t features, overlap;

    if (image->spec.encryption.count && (rbd_get_overlap(image->handle, &overlap) < 0 || overlap > 0))
        return false;
    return !image->cache_forced && rbd_get_features(image->handle, &features) == 0 &&
           !(features & (RBD_FEATURE_JOURNALING | RBD_FEATURE_MIGRATING));
}

static int open_handle(struct rbd_image *image, struct lineage *lineage, struct job *job)
{
    const struct rbd_image_spec *spec = &image->spec;

    find_id(image);
    int rc = lineage_read(lineage, image->client->rados, image->pool, image->id);
    if (rc < 0)
        return job_fail(job, rc, "Cannot find image %s/%s with its data pool and ancestors", spec->pool_name,
                        spec->rbd_name);
    /* A full OSD takes any overwrite that has full-try, so that is only for whoever knows when to stop. */
    struct ceph_session *session = rbd_client_session(image->client, &(const char *){NULL});
    rc = open_in_librbd(image, session != NULL, job);
    if (rc == 0 && image->full_try && !survives_refusals(image)) {
        rbd_close(image->handle);
        rc = open_in_librbd(image, false, job);
    }
    if (rc == 0 && session)
        image->fullness = ceph_session_follow_fullness(session, rbd_get_data_pool_id(image->handle));
    return rc;
}

int rbd_image_open(struct rbd_image *image, struct job *job)
{
    const struct rbd_image_spec *spec = &image->spec;
    int rc = spec->pool_id == POOL_BY_NAME ? rados_ioctx_create(image->client->rados, spec->pool_name, &image->pool)
                                           : rados_ioctx_create2(image->client->rados, spec->pool_id, &image->pool);

    if (rc < 0)
        return job_fail(job, exit_if_fenced(rc), "Cannot open pool %s", spec->pool_name);
    rados_ioctx_set_namespace(image->pool, spec->namespace_name);
    rados_set_pool_full_try(image->pool);
    image->update_watch = NO_UPDATE_WATCH;
    pthread_mutex_init(&image->size_lock, NULL);
    struct lineage lineage;
    if ((rc = open_handle(image, &lineage, job)) < 0)
        rados_ioctx_destroy(image->pool);
    else if ((rc = prepare(image, &lineage, job)) < 0)
        rbd_image_close(image);
    lineage_free(&lineage);
    wipe_passphrases(&image->spec.encryption);
    return exit_if_fenced(rc);
}

int rbd_image_read_size(struct rbd_image *image, struct job *job)
{
    uint64_t size, features;

    pthread_mutex_lock(&image->size_lock);
    int rc = exit_if_fenced(rbd_get_size(image->handle, &size) ?: rbd_get_features(image->handle, &features));
    if (rc == 0) {
        image->size_bytes = size;
        image->is_secondary = features & RBD_FEATURE_NON_PRIMARY;
        /* Its line may be waiting for a refresh. */
        if (image->io_handle != image->handle)
            exit_if_fenced(rbd_get_size(image->io_handle, &size));
    }
    pthread_mutex_unlock(&image->size_lock);
    if (rc < 0)
        return job_fail(job, rc, "Cannot read the header of image %s/%s", image->spec.pool_name, image->spec.rbd_name);
    return 0;
}

void rbd_image_follow_features(struct rbd_image *image)
{
    rbd_image_t handle;

    /* librbd does not support a journal on an encrypted image, and the passphrases are gone. */
    if (!image->full_try || image->spec.encryption.count || image->locked_for_good || survives_refusals(image))
        return;
    if (exit_if_fenced(open_librbd_handle(image, false, &handle)) == 0) {
        image->full_try = false;
        image->io_handle = handle;
    }
}

void rbd_image_close(struct rbd_image *image)
{
    if (image->update_watch != NO_UPDATE_WATCH)
        rbd_update_unwatch(image->handle, image->update_watch);
    header_watch_destroy(image);
    if (image->io_handle != image->handle)
        rbd_close(image->io_handle);
    rbd_close(image->handle);
    presence_destroy(image);
    rados_ioctx_destroy(image->pool);
}

static void put_last(struct letter *letter)
{
    rbd_image_put(SPDK_CONTAINEROF(letter, struct rbd_image, last_put));
}

void rbd_image_put_from_reactor(struct rbd_image *image)
{
    for (unsigned users = image->users; users > 1;) {
        if (atomic_compare_exchange_weak(&image->users, &users, users - 1))
            return;
    }
    image->last_put.deliver = put_last;
    post_to_app_thread(&image->last_put);
}
