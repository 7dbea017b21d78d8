#include "bdev/size.h"

#include "rbd/open.h"
#include "rbd/presence.h"
#include "util/rpc.h"

static void adopt_size(struct rbd_bdev *rbd, const struct job *job, bool grow)
{
    uint64_t blocks = spdk_max(rbd->image.size_bytes / rbd->bdev.blocklen, 1);

    if (rbd->closing)
        return;
    if (job->rc == -ENOENT)
        presence_declare_gone(&rbd->image, job->message);
    if (blocks == rbd->bdev.blockcnt || (blocks > rbd->bdev.blockcnt && !grow))
        return;
    rbd->size.shrunk = blocks < rbd->bdev.blockcnt;
    /* SPDK announces only growth, but its notice is read later and carries no size. Admission checks the true end. */
    spdk_bdev_notify_blockcnt_change(&rbd->bdev, spdk_max(blocks, rbd->bdev.blockcnt + 1));
    rbd->bdev.blockcnt = blocks;
}

static int read_changed_size(struct job *job)
{
    struct rbd_image *image = &SPDK_CONTAINEROF(job, struct rbd_bdev, size.job)->image;
    int rc = rbd_image_read_size(image, job);

    if (rc == 0)
        rbd_image_follow_features(image);
    return rc;
}

static void changed_size_read(struct job *job)
{
    struct rbd_bdev *rbd = SPDK_CONTAINEROF(job, struct rbd_bdev, size.job);

    rbd->size.reading = false;
    adopt_size(rbd, job, rbd->size.auto_resize);
    size_follow(rbd);
    rbd_image_put(&rbd->image);
}

void size_follow(struct rbd_bdev *rbd)
{
    struct size_follower *size = &rbd->size;

    if (!size->stale || size->reading || rbd->closing || !rbd->bdev.ctxt)
        return;
    size->stale = false;
    size->reading = true;
    rbd_image_get(&rbd->image);
    size->job = (struct job){.run = read_changed_size, .done = changed_size_read, .cpus = rbd->image.client->cpus};
    job_start(&size->job);
}

static void note_change(struct letter *letter)
{
    struct rbd_bdev *rbd = SPDK_CONTAINEROF(letter, struct rbd_bdev, size.letter);

    rbd->size.posted = false;
    rbd->size.stale = true;
    size_follow(rbd);
}

/* On a thread of librbd's. Closing the image waits for this call, so the letter arrives before the bdev is freed. */
static void on_header_change(struct rbd_image *image)
{
    struct size_follower *size = &SPDK_CONTAINEROF(image, struct rbd_bdev, image)->size;

    if (!atomic_exchange(&size->posted, true))
        post_to_app_thread(&size->letter);
}

void size_init(struct rbd_bdev *rbd, bool auto_resize)
{
    rbd->size.auto_resize = auto_resize;
    rbd->size.letter.deliver = note_change;
    rbd->image.header_changed = on_header_change;
}

struct refresh {
    struct job job;
    struct rbd_bdev *rbd;
    bool grow;
    void (*done)(struct rbd_bdev *rbd, struct job *job);
};

static int run_refresh(struct job *job)
{
    return rbd_image_read_size(&SPDK_CONTAINEROF(job, struct refresh, job)->rbd->image, job);
}

static void refreshed(struct job *job)
{
    struct refresh *refresh = SPDK_CONTAINEROF(job, struct refresh, job);
    struct rbd_bdev *rbd = refresh->rbd;

    adopt_size(rbd, job, refresh->grow || rbd->size.auto_resize);
    refresh->done(rbd, job);
    free(refresh);
    rbd_image_put(&rbd->image);
}

void size_refresh(struct rbd_bdev *rbd, bool grow, struct spdk_jsonrpc_request *request,
                  void (*done)(struct rbd_bdev *rbd, struct job *job))
{
    struct refresh *refresh = rpc_alloc(request, sizeof(*refresh));

    if (!refresh)
        return;
    rbd_image_get(&rbd->image);
    *refresh = (struct refresh){{run_refresh, refreshed, rbd->image.client->cpus, request}, rbd, grow, done};
    job_start(&refresh->job);
}
