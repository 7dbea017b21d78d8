/* An image has one look at a time, for all the requests that wait. */
#include "rbd/flattens.h"

#include "spdk/likely.h"
#include "spdk/util.h"

#include "rbd/generation.h"
#include "util/clock.h"

#define TRUST_MS 100

void flattens_prepare(struct rbd_image *image, void *handle)
{
    ceph_distrust_ancestors_maps(handle);
    image->line.is_unsettled = ceph_find_unsettled_ancestor(handle, 0, &(struct generation){0});
}

static struct rbd_image *image_of(struct job *job)
{
    return SPDK_CONTAINEROF(job, struct rbd_image, line.job);
}

/* A flatten removes a parent that is in the trash, which can take minutes, before it says that there is none. */
static bool has_parent(rados_t rados, const struct generation_facts *facts)
{
    struct generation_facts parent;

    if (facts->features & RBD_FEATURE_MIGRATING)
        return true; /* the source, at least */
    return facts->overlap && generation_read(rados, &facts->parent, &parent) != -ENOENT;
}

static int look(struct job *job)
{
    struct rbd_image *image = image_of(job);
    rbd_image_t handle = image->io_handle;
    uint64_t began_ms = coarse_now_ms();
    struct generation ancestor;
    struct generation_facts facts;

    for (unsigned i = 0; ceph_find_unsettled_ancestor(handle, i, &ancestor); i++) {
        if (generation_read(image->client->rados, &ancestor, &facts) == 0 && !facts.is_being_copied)
            ceph_correct_ancestor(handle, &ancestor, has_parent(image->client->rados, &facts));
    }
    image->line.trusted_until_ms = began_ms + TRUST_MS;
    return 0;
}

static void looked(struct job *job)
{
    struct rbd_request_queue *waiting = &image_of(job)->line.waiting;
    struct rbd_request *request;

    while ((request = STAILQ_FIRST(waiting))) {
        STAILQ_REMOVE_HEAD(waiting, entry);
        rbd_request_send_home(request);
    }
}

static struct rbd_image **image_slot(struct rbd_request *request)
{
    return (struct rbd_image **)request->engine_state;
}

/* The commands that wait keep the image open. */
static void arrive(struct letter *letter)
{
    struct rbd_request *request = SPDK_CONTAINEROF(letter, struct rbd_request, letter);
    struct rbd_image *image = *image_slot(request);

    if (STAILQ_EMPTY(&image->line.waiting)) {
        STAILQ_INIT(&image->line.waiting);
        image->line.job = (struct job){.run = look, .done = looked, .cpus = image->client->cpus};
        job_start(&image->line.job);
    }
    STAILQ_INSERT_TAIL(&image->line.waiting, request, entry);
}

bool flattens_look_first(struct rbd_image *image, struct rbd_request *request)
{
    if (spdk_likely(!image->line.is_unsettled) || coarse_now_ms() < image->line.trusted_until_ms)
        return false;
    *image_slot(request) = image;
    request->letter.deliver = arrive;
    post_to_app_thread(&request->letter);
    return true;
}
