#include "direct/inspect.h"

#include "spdk/util.h"

#include "rbd/fenced.h"

#define PLAIN_FEATURES                                                                                                 \
    (RBD_FEATURE_LAYERING | RBD_FEATURE_STRIPINGV2 | RBD_FEATURE_EXCLUSIVE_LOCK | RBD_FEATURE_OBJECT_MAP |             \
     RBD_FEATURE_FAST_DIFF | RBD_FEATURE_DEEP_FLATTEN | RBD_FEATURE_DATA_POOL | RBD_FEATURE_OPERATIONS)
#define PLAIN_OPERATIONS                                                                                               \
    (RBD_OPERATION_FEATURE_CLONE_PARENT | RBD_OPERATION_FEATURE_CLONE_CHILD | RBD_OPERATION_FEATURE_GROUP |            \
     RBD_OPERATION_FEATURE_SNAP_TRASH)

static const char UNREADABLE[] = "the image's header could not be read";

/* Settings that librbd applies to each request. */
static const struct {
    const char *name, *plain_value, *obstacle;
} SETTINGS[] = {
    {"rbd_cache", "false", "rbd_cache is set on the pool or the image"},
    {"rbd_persistent_cache_mode", "disabled", "rbd_persistent_cache_mode is set"},
    {"rbd_parent_cache_enabled", "false", "rbd_parent_cache_enabled is set"},
    {"rbd_plugins", "", "rbd_plugins is set"},
    {"rbd_read_from_replica_policy", "default", "rbd_read_from_replica_policy is set"},
    {"rbd_compression_hint", "none", "rbd_compression_hint is set"},
    /* Without its own copy of the data, librbd hangs where it should fail a write for want of the lock (lock.c). */
    {"rbd_disable_zero_copy_writes", "true", "rbd_disable_zero_copy_writes is off on the pool or the image"},
    {"rbd_qos_iops_limit", "0", "rbd_qos_iops_limit is set"},
    {"rbd_qos_bps_limit", "0", "rbd_qos_bps_limit is set"},
    {"rbd_qos_read_iops_limit", "0", "rbd_qos_read_iops_limit is set"},
    {"rbd_qos_read_bps_limit", "0", "rbd_qos_read_bps_limit is set"},
    {"rbd_qos_write_iops_limit", "0", "rbd_qos_write_iops_limit is set"},
    {"rbd_qos_write_bps_limit", "0", "rbd_qos_write_bps_limit is set"},
};

int inspect_layout(struct rbd_image *image, struct direct_layout *layout)
{
    struct object_set *objects = &layout->objects;
    const char *namespace = image->spec.namespace_name ?: "";
    rbd_image_info_t info;
    uint8_t old_format;

    if (rbd_get_old_format(image->handle, &old_format) < 0 || old_format ||
        rbd_stat(image->handle, &info, sizeof(info)) < 0 ||
        rbd_get_block_name_prefix(image->handle, objects->prefix, sizeof(objects->prefix)) < 0 ||
        strlen(namespace) > OSD_MAX_NAMESPACE_BYTES || !ceph_parse_address(image->client->address, &layout->address))
        return -ENOTSUP;
    layout->order = info.order;
    objects->pool = rbd_get_data_pool_id(image->handle);
    objects->prefix_length = strlen(objects->prefix);
    objects->namespace_length = strlen(strcpy(objects->namespace, namespace));
    return 0;
}

static const char *settings_obstacle(rbd_image_t handle, bool *copies_on_read)
{
    rbd_config_option_t options[256];
    int count = SPDK_COUNTOF(options);
    const char *obstacle = NULL;

    if (exit_if_fenced(rbd_config_image_list(handle, options, &count)) < 0)
        return UNREADABLE;
    for (int i = 0; i < count; i++) {
        if (strcmp(options[i].name, "rbd_clone_copy_on_read") == 0)
            *copies_on_read = strcasecmp(options[i].value, "false") != 0;
        for (size_t s = 0; s < SPDK_COUNTOF(SETTINGS); s++) {
            if (strcmp(options[i].name, SETTINGS[s].name) == 0 &&
                strcasecmp(options[i].value, SETTINGS[s].plain_value) != 0)
                obstacle = SETTINGS[s].obstacle;
        }
    }
    rbd_config_image_list_cleanup(options, count);
    return obstacle;
}

static const char *features_obstacle(const struct direct_image *direct, struct direct_view *found)
{
    const struct rbd_image *image = direct->image;
    uint64_t features, operations, stripe_count;

    if (exit_if_fenced(rbd_get_features(image->handle, &features)) < 0 ||
        rbd_get_op_features(image->handle, &operations) < 0 || rbd_get_stripe_count(image->handle, &stripe_count) < 0 ||
        rbd_get_overlap(image->handle, &found->inheritance.overlap) < 0 ||
        rbd_get_size(image->handle, &found->size_bytes) < 0)
        return UNREADABLE;
    if (!(features & RBD_FEATURE_EXCLUSIVE_LOCK))
        found->write_obstacle = "writes take librbd: the image lacks the exclusive-lock feature";
    if (features & RBD_FEATURE_JOURNALING)
        return "the image has the journaling feature";
    if (features & RBD_FEATURE_NON_PRIMARY)
        return "the image is mirrored, and not the primary";
    if (features & RBD_FEATURE_MIGRATING)
        return "the image is being migrated";
    if (features & ~PLAIN_FEATURES || operations & ~PLAIN_OPERATIONS)
        return "the image has a feature that the direct path does not know";
    if (stripe_count != 1 || image->stripe_unit != UINT64_C(1) << direct->layout.order)
        return "the image is striped";
    /* librbd keeps the cache that it had when it opened the image, whatever the settings have become. */
    return image->cache_forced ? SETTINGS[0].obstacle : NULL;
}

struct direct_view *inspect_image(struct direct_image *direct)
{
    struct rbd_image *image = direct->image;
    struct direct_view *found = malloc(sizeof(*found));
    bool copies_on_read = false;

    if (!found)
        return NULL;
    *found = (struct direct_view){.header_changes = direct->signals.header_changes};
    found->obstacle = features_obstacle(direct, found) ?: settings_obstacle(image->handle, &copies_on_read);
    found->failed = found->obstacle == UNREADABLE;
    if (found->obstacle)
        return found;
    found->session = rbd_client_session(image->client, &found->obstacle);
    if (found->session && ceph_session_follow_pool(found->session, direct->layout.objects.pool) < 0)
        found->obstacle = "the direct path could not get the OSD map";
    found->failed = found->obstacle != NULL;
    if (!found->failed && found->inheritance.overlap && !copies_on_read) {
        struct generation head = generation_at_head(image->pool, image->id);

        ancestry_read(&direct->ancestry, image->client->rados, found->session, &head, &found->inheritance);
    }
    return found;
}
