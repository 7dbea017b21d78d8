#include "rbd/latest_map.h"

#include "spdk/util.h"

#include "rbd/fenced.h"

struct map_job {
    struct job job;
    rados_t rados;
    struct rbd_request *request;
};

static int run(struct job *job)
{
    return exit_if_fenced(rados_wait_for_latest_osdmap(SPDK_CONTAINEROF(job, struct map_job, job)->rados));
}

static void done(struct job *job)
{
    struct map_job *wait = SPDK_CONTAINEROF(job, struct map_job, job);

    wait->request->result = job->rc;
    rbd_request_send_home(wait->request);
    free(wait);
}

static void start(struct letter *letter)
{
    job_start(SPDK_CONTAINEROF(letter, struct job, letter));
}

void await_latest_map(struct rbd_image *image, struct rbd_request *request)
{
    struct map_job *wait = malloc(sizeof(*wait));

    if (!wait) {
        request->result = -ENOMEM;
        return rbd_request_send_home(request);
    }
    *wait = (struct map_job){{run, done, .letter.deliver = start}, image->client->rados, request};
    post_to_app_thread(&wait->job.letter);
}
