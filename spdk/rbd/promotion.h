/* Ceph tells nobody when it promotes a mirrored image, so librbd would go on refusing writes to it. */
#pragma once

#include "rbd/image.h"

/*
 * On the reactor of a change that librbd has refused. Calls its `done` with -EROFS if the image is still not the
 * primary, and otherwise with 0 once librbd has been told.
 */
void promotion_look(struct rbd_image *image, struct rbd_request *request);
