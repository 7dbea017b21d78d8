/* Reads the object maps that librbd stores. These block, and load the page that has this object into the table. */
#pragma once

#include "direct/object_table.h"
#include "rbd/generation.h"

/* A map that is not valid teaches nothing. */
void stored_map_load_snapshot(rados_t rados, const struct generation *snapshot, struct object_table *table,
                              uint64_t object);

/* `head` is NULL if the caller does not trust its map. */
void stored_map_load_head(rados_t rados, const struct generation *head, struct object_table *table, uint64_t object);
