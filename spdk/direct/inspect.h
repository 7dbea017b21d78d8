/* Which images may go direct. It is a list of what is allowed, so whatever Ceph adds later stays on librbd. */
#pragma once

#include "direct/image.h"

/* These block. */
int inspect_layout(struct rbd_image *image, struct direct_layout *layout);
struct direct_view *inspect_image(struct direct_image *direct); /* NULL without memory; otherwise free() it */
