/* Opening an image, checking that it is safe to serve, and closing it. */
#pragma once

#include "rbd/image.h"

void rbd_image_spec_free(struct rbd_image_spec *spec);

/* These block, so they belong in a job. Opening leaves nothing behind when it fails. */
int rbd_image_open(struct rbd_image *image, struct job *job);
int rbd_image_read_size(struct rbd_image *image, struct job *job);
void rbd_image_close(struct rbd_image *image);
