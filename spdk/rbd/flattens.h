/*
 * librbd opens a clone's ancestors once, and never hears that one has been flattened, after which the snapshot above it
 * may be removed. It would go wrong in two ways, in reads and in copy-ups:
 *
 *  - by that ancestor's old object map, it would pass over the objects that the flatten has made;
 *  - a flatten makes no object for zeros. It would look for those in the removed snapshot, and then in that one's
 *    parent, whose data the zeros had replaced.
 *
 * So it is kept from using such maps, and a line that is long enough for the second is read again while librbd has
 * work.
 *
 * Nor does it hear that the migration of a parent has been carried out, after which the source is removed. So such a
 * line is read again too. Until then the old map is needed: it passes over objects that are half copied.
 */
#pragma once

#include "rbd/image.h"

/* Blocks briefly. For a handle that has just been opened or refreshed. */
void flattens_prepare(struct rbd_image *image, void *handle);

/* On the request's reactor, before librbd gets it. True if it has taken the request, whose `done` it then calls. */
bool flattens_look_first(struct rbd_image *image, struct rbd_request *request);
