/*
 * librbd opens a clone's ancestors once, and never hears that one has been flattened or migrated, after which a
 * snapshot in its line is removed. It would take that one's objects for holes, and read zeros or an older ancestor's
 * data instead: for hosts, for copy-ups, and for a flatten that another client has asked for.
 *
 * So what librbd reads from a parent counts only if the headers say afterwards that its line still holds. If not, the
 * line is cut short or opened anew, and the request fails with ESTALE before it has stored any of that data.
 *
 * A clone with one ancestor needs none of this: it is told of a migration, and its flatten leaves holes only for zeros.
 */
#pragma once

#include "rbd/image.h"

/* How often to send a request that fails with ESTALE. Each failure mends a link, or raced with that. */
#define MAX_LINE_ATTEMPTS 100

/* For a handle that has just been opened. */
void line_guard(struct rbd_image *image, rbd_image_t handle);
