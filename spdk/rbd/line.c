#include "rbd/line.h"

#include "spdk/log.h"

#include "rbd/generation.h"
#include "rbd/lineage.h"

/* librbd drops its old parent even if it cannot open the new one, so it is asked to only if that should work. */
static int judge_new_line(struct rbd_image *image)
{
    struct lineage lineage;
    int rc = lineage_read(&lineage, image->client->rados, image->pool, image->id);

    lineage_free(&lineage);
    if (rc < 0)
        return rc == -ENOENT ? -ESTALE : rc;
    return CEPH_LINK_REOPEN;
}

/* The passphrases are gone, so only a new namespace can load them again. */
static int refuse_without_keys(struct rbd_image *image)
{
    if (!atomic_exchange(&image->line.lacks_keys, true))
        SPDK_ERRLOG(
            "Image %s/%s cannot read its encrypted parent after a migration: delete its namespace and add it again\n",
            image->spec.pool_name, image->spec.rbd_name);
    return -EIO;
}

static int judge(void *context, const struct ceph_link *link)
{
    struct rbd_image *image = context;
    rados_t rados = image->client->rados;
    struct generation_facts child;
    int rc;

    if (link->lacks_keys)
        return refuse_without_keys(image);
    if (link->is_migration && link->child.snapshot == HEAD_OF_IMAGE)
        return CEPH_LINK_HOLDS; /* librbd hears of the image's own */
    if (!link->is_migration && (rc = generation_check_snapshot(rados, &link->parent)) != -ENOENT)
        return rc < 0 ? rc : CEPH_LINK_HOLDS;
    /* If the child has gone meanwhile, the next look stops at the link before. */
    if ((rc = generation_read(rados, &link->child, &child)) < 0)
        return rc == -ENOENT ? -ESTALE : rc;
    if (link->is_migration)
        return child.is_being_copied ? CEPH_LINK_HOLDS : judge_new_line(image);
    /* A flatten removes a parent that is in the trash, which can take minutes, before it says that there is none. */
    if (child.overlap == 0 || generations_are_equal(&child.parent, &link->parent))
        return CEPH_LINK_CUT;
    return judge_new_line(image);
}

static void mended(void *context)
{
    struct rbd_image *image = context;

    image->line.mends++;
    image->header_changed(image); /* for a refresh even if no request follows */
}

void line_guard(struct rbd_image *image, rbd_image_t handle)
{
    ceph_guard_line(handle, &(struct ceph_line_keeper){judge, mended, image});
}
