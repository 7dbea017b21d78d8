#include "direct/stored_map.h"

#include "spdk/util.h"

#include "rbd/fenced.h"

static void load_nothing(struct object_table *table, uint64_t object)
{
    object_table_learn_page(table, object, (struct reader){0}, (struct reader){0});
}

void stored_map_load(rados_t rados, const struct generation *generation, struct object_table *table, uint64_t object)
{
    char name[OBJECT_MAP_NAME_BYTES], header[STORED_HEADER_BYTES], states[STORED_PAGE_BYTES];
    size_t header_bytes = 0, state_bytes = 0;
    rados_ioctx_t pool;

    generation_name_object_map(generation, name);
    if (generation_open_pool(rados, generation, &pool) < 0)
        return load_nothing(table, object);
    rados_read_op_t op = rados_create_read_op();
    rados_read_op_read(op, 0, sizeof(header), header, &header_bytes, NULL);
    rados_read_op_read(op, sizeof(header) + object / OBJECTS_PER_PAGE * sizeof(states), sizeof(states), states,
                       &state_bytes, NULL);
    if (exit_if_fenced(rados_read_op_operate(op, pool, name, 0)) < 0)
        header_bytes = 0;
    rados_release_read_op(op);
    rados_ioctx_destroy(pool);
    object_table_learn_page(table, object, (struct reader){(uint8_t *)header, header_bytes},
                            (struct reader){(uint8_t *)states, state_bytes});
}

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

    if (may_trust_map(direct))
        stored_map_load(direct->image->client->rados, &head, direct->loader.table, direct->loader.object);
    else
        load_nothing(direct->loader.table, direct->loader.object);
    return 0;
}

static void loaded(struct job *job)
{
    struct direct_image *direct = image_of(job);

    object_table_put(direct->loader.table);
    direct->loader.busy = false;
    rbd_image_put(direct->image);
}

void stored_map_want(struct direct_image *direct, struct object_table *table, uint64_t object)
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
