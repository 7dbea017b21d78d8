/* Fills tables of objects from the object maps that librbd stores. */
#pragma once

#include "direct/image.h"
#include "rbd/generation.h"

/* Blocks. Loads the page that has this object into the ancestor's table, if its map is valid. */
void stored_map_load_ancestor(rados_t rados, struct ancestor *ancestor, uint64_t object);

/* On a reactor. Has the page loaded into a valid grant's table, unless the image is busy with another. */
void stored_map_want(struct direct_image *direct, struct object_table *table, uint64_t object);
