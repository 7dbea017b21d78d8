#include "rbd/lineage.h"

#include "spdk/stdinc.h"

#include "rbd/generation.h"

static int add_pool(struct lineage *lineage, rados_t rados, int64_t id)
{
    for (unsigned i = 0; i < lineage->count; i++) {
        if (rados_ioctx_get_id(lineage->pools[i]) == id)
            return 0;
    }
    if (lineage->count == MAX_LINEAGE_POOLS)
        return -E2BIG;
    int rc = rados_ioctx_create2(rados, id, &lineage->pools[lineage->count]);
    if (rc == 0)
        lineage->count++;
    return rc;
}

static int read_once(struct lineage *lineage, rados_t rados, rados_ioctx_t pool, const char *image_id)
{
    struct generation image = generation_at_head(pool, image_id);
    struct generation_facts facts;

    lineage->count = 0;
    /* The old format has neither data pools nor parents. */
    if (!image_id[0])
        return add_pool(lineage, rados, image.pool);
    for (int depth = 0; depth < MAX_ANCESTORS; depth++, image = facts.parent) {
        int rc = add_pool(lineage, rados, image.pool)
                     ?: generation_read(rados, &image, &facts) ?: add_pool(lineage, rados, facts.data_pool);

        if (rc < 0 || facts.overlap == 0)
            return rc;
    }
    return 0;
}

int lineage_read(struct lineage *lineage, rados_t rados, rados_ioctx_t pool, const char *image_id)
{
    int rc = read_once(lineage, rados, pool, image_id);

    /* A clone may have been flattened, and its parent removed, between two reads. */
    if (rc == -ENOENT) {
        lineage_free(lineage);
        rc = read_once(lineage, rados, pool, image_id);
    }
    return lineage_exists(lineage) ? rc : -ENOENT;
}

void lineage_free(struct lineage *lineage)
{
    for (unsigned i = 0; i < lineage->count; i++)
        rados_ioctx_destroy(lineage->pools[i]);
    lineage->count = 0;
}

bool lineage_exists(const struct lineage *lineage)
{
    char name[1];

    /* Of a pool that is there, this says ERANGE. */
    for (unsigned i = 0; i < lineage->count; i++) {
        if (rados_ioctx_get_pool_name(lineage->pools[i], name, sizeof(name)) == -ENOENT)
            return false;
    }
    return true;
}
