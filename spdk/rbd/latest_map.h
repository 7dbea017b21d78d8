#pragma once

#include "rbd/image.h"
#include "rbd/request.h"

/* On the request's reactor. Calls its `done` there once the image's client has the newest OSD map, or with an error. */
void await_latest_map(struct rbd_image *image, struct rbd_request *request);
