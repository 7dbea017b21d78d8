#include "bdev/serve.h"

#include "bdev/admission.h"
#include "bdev/lane.h"
#include "rbd/handover.h"
#include "util/rpc.h"

const struct rbd_bdev_extension *g_rbd_bdev_extension;

struct handover {
    struct job job;
    struct drain drain;
    struct rbd_bdev *rbd;
    struct spdk_json_val *fenced;
    atomic_bool decided; /* a withdrawal has either begun to release the lock or been called off */
};

static struct handover *handover_of(struct job *job)
{
    return SPDK_CONTAINEROF(job, struct handover, job);
}

static struct handover *begin_handover(struct rbd_bdev *rbd, struct spdk_jsonrpc_request *request,
                                       int (*run)(struct job *), void (*done)(struct job *))
{
    struct handover *handover = rpc_alloc(request, sizeof(*handover));

    if (handover) {
        rbd_image_get(&rbd->image);
        *handover = (struct handover){{run, done, rbd->image.client->cpus, request}, .rbd = rbd};
    }
    return handover;
}

static void end_handover(struct job *job)
{
    struct rbd_bdev *rbd = handover_of(job)->rbd;

    if (rbd->withdrawal == handover_of(job))
        rbd->withdrawal = NULL;
    if (job->request)
        job_reply(job);
    rbd_image_put(&rbd->image);
    free(handover_of(job));
}

static void stop_serving(struct rbd_bdev *rbd)
{
    admission_set_serving(rbd, false);
    if (rbd->direct)
        direct_withdraw(rbd->direct);
    if (g_rbd_bdev_extension)
        g_rbd_bdev_extension->suspend(rbd);
}

static int take_over(struct job *job)
{
    struct rbd_bdev *rbd = handover_of(job)->rbd;
    int rc = rbd_image_take_over(&rbd->image, handover_of(job)->fenced, job);

    if (rc == 0 && g_rbd_bdev_extension) {
        /* A withdrawal that was called off has not waited for them. */
        g_rbd_bdev_extension->await_stores(rbd);
        rc = g_rbd_bdev_extension->load(rbd, job);
    }
    return rc == 0 && rbd->spec.exclusive ? rbd_image_lock_for_good(&rbd->image, job) : rc;
}

static void end_takeover(struct job *job)
{
    struct rbd_bdev *rbd = handover_of(job)->rbd;

    if (job->rc < 0)
        stop_serving(rbd);
    admission_release(rbd);
    end_handover(job);
}

static void taken_over(struct job *job)
{
    if (job->rc == 0 && g_rbd_bdev_extension)
        g_rbd_bdev_extension->enforce(handover_of(job)->rbd, job, end_takeover);
    else
        end_takeover(job);
}

void rbd_bdev_serve(struct rbd_bdev *rbd, struct spdk_json_val *fenced, struct spdk_jsonrpc_request *request)
{
    if (rbd->admission.serving)
        return spdk_jsonrpc_send_bool_response(request, true);
    struct handover *handover = begin_handover(rbd, request, take_over, taken_over);
    if (!handover)
        return;
    handover->fenced = fenced;
    admission_hold(rbd);
    if (rbd->direct)
        direct_serve(rbd->direct);
    admission_set_serving(rbd, true);
    job_start(&handover->job);
}

static int release_lock(struct job *job)
{
    struct rbd_bdev *rbd = handover_of(job)->rbd;

    if (g_rbd_bdev_extension)
        g_rbd_bdev_extension->await_stores(rbd);
    return atomic_exchange(&handover_of(job)->decided, true) ? 0 : rbd_image_release_lock(&rbd->image, job);
}

static void drained(struct drain *drain)
{
    struct handover *handover = SPDK_CONTAINEROF(drain, struct handover, drain);

    if (handover->decided)
        end_handover(&handover->job);
    else if (handover->rbd->direct)
        direct_when_lock_is_unused(handover->rbd->direct, &handover->job);
    else
        job_start(&handover->job);
}

void rbd_bdev_withdraw(struct rbd_bdev *rbd, struct spdk_jsonrpc_request *request)
{
    struct handover *handover = begin_handover(rbd, request, release_lock, end_handover);

    if (!handover)
        return;
    rbd->withdrawal = handover;
    stop_serving(rbd);
    handover->drain.done = drained;
    lanes_wait_until_empty(rbd, &handover->drain);
}

void rbd_bdev_call_off_withdrawal(struct rbd_bdev *rbd)
{
    struct handover *handover = rbd->withdrawal;

    if (!handover || atomic_exchange(&handover->decided, true))
        return;
    /* Its waits cannot be cut short, so it lingers until they end, and then does nothing. */
    rpc_fail(handover->job.request, -ECANCELED, "The withdrawal of %s was called off", rbd->spec.name);
    handover->job.request = NULL;
}
