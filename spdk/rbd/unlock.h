/* Loads an image's LUKS keys without holding up any of Ceph's threads. */
#pragma once

#include "rbd/image.h"

/* Blocks. One key is derived at a time, in the target and its control plane together. */
int rbd_image_unlock(struct rbd_image *image);
