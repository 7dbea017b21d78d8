#include "rbd/latest_map.h"

#include "rbd/request_job.h"

static int fetch_map(struct rbd_image *image, struct rbd_request *request)
{
    return rados_wait_for_latest_osdmap(image->client->rados);
}

void await_latest_map(struct rbd_image *image, struct rbd_request *request)
{
    rbd_request_run_job(image, request, fetch_map);
}
