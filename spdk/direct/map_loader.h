/* Fills a grant's table of objects from the image's stored map, a page at a time. */
#pragma once

#include "direct/image.h"

/* On a reactor. Has the page loaded into a valid grant's table, unless the image is busy with another. */
void map_loader_want(struct direct_image *direct, struct object_table *table, uint64_t object);
