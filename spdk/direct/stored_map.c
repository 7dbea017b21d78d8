#include "direct/stored_map.h"

#include "spdk/util.h"

#include "rbd/fenced.h"

/* Without a header it teaches nothing. */
struct stored_page {
    size_t header_bytes, state_bytes;
    char header[STORED_HEADER_BYTES], states[STORED_PAGE_BYTES];
};

static void read_page(rados_t rados, const struct generation *generation, uint64_t object, struct stored_page *page)
{
    char name[OBJECT_MAP_NAME_BYTES];
    rados_ioctx_t pool;

    generation_name_object_map(generation, name);
    if (generation_open_pool(rados, generation, &pool) < 0)
        return;
    rados_read_op_t op = rados_create_read_op();
    rados_read_op_read(op, 0, STORED_HEADER_BYTES, page->header, &page->header_bytes, NULL);
    rados_read_op_read(op, STORED_HEADER_BYTES + object / OBJECTS_PER_PAGE * STORED_PAGE_BYTES, STORED_PAGE_BYTES,
                       page->states, &page->state_bytes, NULL);
    if (exit_if_fenced(rados_read_op_operate(op, pool, name, 0)) < 0)
        page->header_bytes = 0;
    rados_release_read_op(op);
    rados_ioctx_destroy(pool);
}

static void learn_page(struct object_table *table, uint64_t object, const struct stored_page *page)
{
    object_table_learn_page(table, object, (struct reader){(const uint8_t *)page->header, page->header_bytes},
                            (struct reader){(const uint8_t *)page->states, page->state_bytes});
}

static bool has_valid_map(rados_t rados, const struct generation *snapshot)
{
    struct generation_facts facts;

    return generation_read(rados, snapshot, &facts) == 0 && facts.features & RBD_FEATURE_OBJECT_MAP && facts.flags == 0;
}

void stored_map_load_ancestor(rados_t rados, struct ancestor *ancestor, uint64_t object)
{
    struct stored_page page = {0};

    /*
     * Enabling the feature gives each snapshot an empty map, flagged invalid until it is rebuilt. Clones hear of
     * neither, and either may come between two of these reads.
     */
    if (has_valid_map(rados, &ancestor->generation))
        read_page(rados, &ancestor->generation, object, &page);
    if (page.header_bytes && !has_valid_map(rados, &ancestor->generation))
        page.header_bytes = 0;
    learn_page(ancestor->table, object, &page);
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
    struct stored_page page = {0};

    if (may_trust_map(direct))
        read_page(direct->image->client->rados, &head, direct->loader.object, &page);
    learn_page(direct->loader.table, direct->loader.object, &page);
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
