/* The pools that an image cannot be read without: its header's, its data's, and those of all its ancestors. */
#pragma once

#include <rados/librados.h>
#include <stdbool.h>

#define MAX_LINEAGE_POOLS 64

struct lineage {
    unsigned count;
    rados_ioctx_t pools[MAX_LINEAGE_POOLS];
};

/*
 * Blocks. -ENOENT if the image, an ancestor or one of the pools is gone. Free the lineage either way. It reads the
 * headers itself: asked to open an image that lacks a pool, librbd waits for a map on the thread that would deliver it.
 */
int lineage_read(struct lineage *lineage, rados_t rados, rados_ioctx_t pool, const char *image_id);
void lineage_free(struct lineage *lineage);

/* By the client's own OSD map, with no I/O. */
bool lineage_exists(const struct lineage *lineage);
