#include "rbd/request_job.h"

#include "spdk/util.h"

#include "rbd/fenced.h"

struct request_job {
    struct job job;
    struct rbd_image *image;
    struct rbd_request *request;
    int (*run)(struct rbd_image *image, struct rbd_request *request);
};

static int run_job(struct job *job)
{
    struct request_job *call = SPDK_CONTAINEROF(job, struct request_job, job);

    return exit_if_fenced(call->run(call->image, call->request));
}

static void end_job(struct job *job)
{
    struct request_job *call = SPDK_CONTAINEROF(job, struct request_job, job);

    call->request->result = job->rc;
    rbd_request_send_home(call->request);
    free(call);
}

void rbd_request_run_job(struct rbd_image *image, struct rbd_request *request,
                         int (*run)(struct rbd_image *image, struct rbd_request *request))
{
    struct request_job *call = malloc(sizeof(*call));

    if (!call) {
        request->result = -ENOMEM;
        return rbd_request_send_home(request);
    }
    *call = (struct request_job){{run_job, end_job, image->client->cpus}, image, request, run};
    job_post(&call->job);
}
