/* An image at a snapshot, or at its head, and what its header says of it. Nothing here opens it in librbd. */
#pragma once

#include <rados/librados.h>

#include "ceph/lines.h"

#define HEAD_OF_IMAGE ((uint64_t)-2)
#define OBJECT_MAP_NAME_BYTES (GENERATION_NAME_BYTES + 64)
#define MAX_ANCESTORS 1024

struct generation_facts {
    int64_t data_pool;
    uint64_t overlap; /* how many bytes it inherits; 0 if it has no parent */
    struct generation parent;

    /* Of a snapshot only. */
    uint64_t features, flags, stripe_unit, stripe_count;
    uint64_t object_count; /* or a few more */
    uint8_t order;
    char prefix[GENERATION_NAME_BYTES];
    bool is_kept;         /* librbd will not remove it: it has clones, or is protected */
    bool is_being_copied; /* by a migration that has yet to be carried out in full */
};

struct generation generation_at_head(rados_ioctx_t pool, const char *image_id);
bool generations_are_equal(const struct generation *one, const struct generation *other);
void generation_name_object_map(const struct generation *generation, char name[OBJECT_MAP_NAME_BYTES]);

/* Opens the pool and namespace of its header. */
int generation_open_pool(rados_t rados, const struct generation *generation, rados_ioctx_t *pool);

/* Blocks. -ENOENT if the snapshot is gone, or is in the trash with no clones, when its data may go at any time. */
int generation_check_snapshot(rados_t rados, const struct generation *generation);

/* Blocks. -ENOENT if it is gone. */
int generation_read(rados_t rados, const struct generation *generation, struct generation_facts *facts);
