#include "rbd/request.h"

#include "spdk/util.h"

#include "rbd/fenced.h"
#include "rbd/image.h"

struct request_job {
    struct job job;
    struct rbd_image *image;
    struct rbd_request *request;
    int (*run)(struct rbd_image *image, struct rbd_request *request);
};

static void arrive(struct letter *letter)
{
    struct rbd_request *request = SPDK_CONTAINEROF(letter, struct rbd_request, letter);

    request->done(request);
}

void rbd_request_send_home(struct rbd_request *request)
{
    request->letter.deliver = arrive;
    mailbox_post(request->home, &request->letter);
}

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
