/*
 * A bdev that takes an image's place in a namespace while the image is closed, so that hosts keep their disk. It has
 * no data, and answers every command with a path status, which makes the host send it again.
 */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/bdev_module.h"

struct stand_in {
    struct spdk_bdev bdev;
    bool read_only;
};

/* NULL if the bdev is not one. Any thread. */
struct stand_in *stand_in_of(const struct spdk_bdev *bdev);
