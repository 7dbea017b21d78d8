/*
 * Ceph reads a missing object as zeros, or from a clone's parent, whether it was never written or its image or pool has
 * been removed. So such an answer goes to a host only while the image is known to be present:
 *
 *  - librbd removes no image that has a watcher, and an OSD keeps a watch for a set time after it last heard from it;
 *  - librados takes a pool's objects for missing only once its own OSD map lacks the pool, which we can see.
 */
#pragma once

#include "rbd/image.h"
#include "rbd/lineage.h"

/* In the jobs that open and close the image. Creation empties the lineage. */
int presence_create(struct rbd_image *image, struct lineage *lineage);
void presence_destroy(struct rbd_image *image);

/* After an answer from librbd, but not in its callback, nor on a reactor. False if that answer must wait for
 * presence_is_known(). */
bool presence_check_pools(struct rbd_image *image);

/* Any thread. If it is not, a job finds out: ask again, until it is or the image is `gone`. */
bool presence_is_known(struct rbd_image *image);

/* App thread. From now on all I/O fails. */
void presence_declare_gone(struct rbd_image *image, const char *evidence);
