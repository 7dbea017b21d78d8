/* Opening an image, checking that it is safe to serve, and closing it. */
#pragma once

#include "rbd/image.h"

void rbd_image_spec_free(struct rbd_image_spec *spec);

/* These block, so they belong in a job. Opening leaves nothing behind when it fails. */
int rbd_image_open(struct rbd_image *image, struct job *job);
int rbd_image_read_size(struct rbd_image *image, struct job *job);
void rbd_image_close(struct rbd_image *image);

/*
 * Blocks; one call at a time. An image that gets a journal while it is open can no longer use full-try, so it is opened
 * a second time for its I/O. The two handles pass the lock on as any two clients do.
 */
void rbd_image_follow_features(struct rbd_image *image);
