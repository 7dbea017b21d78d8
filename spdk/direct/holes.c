/* An image has one job at a time, for all the holes that came before it began. */
#include "direct/holes.h"

#include "spdk/util.h"

#include "direct/stored_map.h"

static void start_batch(struct direct_image *direct);

static struct direct_image *image_of(struct job *job)
{
    return SPDK_CONTAINEROF(job, struct direct_image, holes.job);
}

static bool is_kept(struct direct_image *direct, const struct ancestor *ancestor)
{
    struct generation_facts facts;

    if (generation_read(direct->image->client->rados, &ancestor->generation, &facts) == 0 && facts.is_kept)
        return true;
    direct->ancestry.is_outdated = true;
    direct_header_changed(direct); /* to have its line read again */
    return false;
}

static int check_batch(struct job *job)
{
    struct direct_image *direct = image_of(job);
    const struct ancestor *last_asked = NULL;
    bool kept = false;
    struct hole *hole;

    STAILQ_FOREACH (hole, &direct->holes.batch, entry) {
        struct ancestor *ancestor = hole->ancestor;

        if (object_table_lacks_page(ancestor->table, hole->object))
            stored_map_load_snapshot(direct->image->client->rados, &ancestor->generation, ancestor->table,
                                     hole->object);
        if (object_state(ancestor->table, hole->object) == OBJECT_ABSENT)
            continue;
        if (ancestor != last_asked)
            kept = is_kept(direct, last_asked = ancestor);
        if (kept)
            object_table_set(ancestor->table, hole->object, OBJECT_ABSENT);
    }
    return 0;
}

static void come_home(struct letter *letter)
{
    struct hole *hole = SPDK_CONTAINEROF(letter, struct hole, letter);

    hole->checked(hole);
}

static void batch_checked(struct job *job)
{
    struct direct_image *direct = image_of(job);
    struct hole *hole;

    while ((hole = STAILQ_FIRST(&direct->holes.batch))) {
        STAILQ_REMOVE_HEAD(&direct->holes.batch, entry);
        hole->letter.deliver = come_home;
        mailbox_post(hole->home, &hole->letter);
    }
    start_batch(direct);
}

/* The commands that wait for it keep the image open. */
static void start_batch(struct direct_image *direct)
{
    struct hole_checker *checker = &direct->holes;

    if (!STAILQ_EMPTY(&checker->batch) || STAILQ_EMPTY(&checker->waiting))
        return;
    STAILQ_CONCAT(&checker->batch, &checker->waiting);
    checker->job = (struct job){.run = check_batch, .done = batch_checked, .cpus = direct->image->client->cpus};
    job_start(&checker->job);
}

static void arrive(struct letter *letter)
{
    struct hole *hole = SPDK_CONTAINEROF(letter, struct hole, letter);

    STAILQ_INSERT_TAIL(&hole->direct->holes.waiting, hole, entry);
    start_batch(hole->direct);
}

void holes_check(struct hole *hole)
{
    hole->letter.deliver = arrive;
    post_to_app_thread(&hole->letter);
}
