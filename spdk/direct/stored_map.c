#include "direct/stored_map.h"

#include <rbd/librbd.h>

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

void stored_map_load_snapshot(rados_t rados, const struct generation *snapshot, struct object_table *table,
                              uint64_t object)
{
    struct stored_page page = {0};

    /*
     * Enabling the feature gives each snapshot an empty map, flagged invalid until it is rebuilt. Clones hear of
     * neither, and either may come between two of these reads.
     */
    if (has_valid_map(rados, snapshot))
        read_page(rados, snapshot, object, &page);
    if (page.header_bytes && !has_valid_map(rados, snapshot))
        page.header_bytes = 0;
    learn_page(table, object, &page);
}

void stored_map_load_head(rados_t rados, const struct generation *head, struct object_table *table, uint64_t object)
{
    struct stored_page page = {0};

    if (head)
        read_page(rados, head, object, &page);
    learn_page(table, object, &page);
}
