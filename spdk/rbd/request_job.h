#pragma once

#include "rbd/image.h"

/* On the request's reactor. Has a job make a blocking call, whose return value is the request's result, then `done`. */
void rbd_request_run_job(struct rbd_image *image, struct rbd_request *request,
                         int (*run)(struct rbd_image *image, struct rbd_request *request));
