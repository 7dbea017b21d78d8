#include "direct/map_loader.h"

#include "spdk/util.h"

#include "direct/stored_map.h"
#include "rbd/fenced.h"

static struct direct_image *image_of(struct job *job)
{
    return SPDK_CONTAINEROF(job, struct direct_image, loader.job);
}

static bool may_trust_map(struct direct_image *direct)
{
    rbd_image_t handle = direct->image->io_handle;
    uint64_t features, flags;

    if (direct->loader.distrusts_map || exit_if_fenced(rbd_get_features(handle, &features)) < 0 ||
        !(features & RBD_FEATURE_OBJECT_MAP))
        return false;
    /*
     * The grant may know of a snapshot for which librbd has yet to turn the dirty objects clean. Until it has, it holds
     * flushes back, like writes.
     */
    return exit_if_fenced(rbd_flush(handle)) == 0 && exit_if_fenced(rbd_get_flags(handle, &flags)) == 0 && flags == 0;
}

static int load(struct job *job)
{
    struct direct_image *direct = image_of(job);
    struct generation head = generation_at_head(direct->image->pool, direct->image->id);

    stored_map_load_head(direct->image->client->rados, may_trust_map(direct) ? &head : NULL, direct->loader.table,
                         direct->loader.object);
    return 0;
}

static void loaded(struct job *job)
{
    struct direct_image *direct = image_of(job);

    object_table_put(direct->loader.table);
    direct->loader.busy = false;
    rbd_image_put(direct->image);
}

void map_loader_want(struct direct_image *direct, struct object_table *table, uint64_t object)
{
    struct map_loader *loader = &direct->loader;

    if (loader->busy || atomic_exchange(&loader->busy, true))
        return;
    rbd_image_get(direct->image);
    table->references++;
    loader->table = table;
    loader->object = object;
    loader->job = (struct job){.run = load, .done = loaded, .cpus = direct->image->client->cpus};
    job_post(&loader->job);
}
