#include "rbd/presence.h"

#include "spdk/log.h"
#include "spdk/util.h"

#include "msgr/wire.h"
#include "rbd/fenced.h"
#include "rbd/watch.h"
#include "util/clock.h"

/* The rest of the watch's time-out is a margin for clocks that drift or step. */
#define TRUST_NS (HEADER_WATCH_TIMEOUT_SEC * 2 / 3 * NS_PER_SEC)
#define RENEW_AHEAD_NS (5 * NS_PER_SEC)
#define RETRY_US 100000
#define MAX_POOLS 64
#define MAX_ANCESTORS 256
#define TRASH_STATE_REMOVING 2

struct pool_list {
    unsigned count;
    rados_ioctx_t all[MAX_POOLS];
};

struct presence {
    struct rbd_image *image;

    /* Any thread. Presence is known until that time, unless there has been a doubt or a broken watch since. */
    _Atomic uint64_t known_until_ns, known_despite, doubts;
    atomic_bool inquiring;

    /* Those of the image and its ancestors. Reactors never take the lock. */
    pthread_mutex_t pools_lock;
    struct pool_list pools;

    /* Of the one inquiry that is under way. */
    struct letter letter;
    struct job job;
};

static uint64_t count_doubts(const struct presence *presence)
{
    return presence->doubts + header_watch_breaks(presence->image);
}

static bool pools_exist(struct presence *presence)
{
    bool exist = true;
    char name[1];

    /* This looks only at the client's own map, and says ERANGE of a pool that is there. */
    pthread_mutex_lock(&presence->pools_lock);
    for (unsigned i = 0; i < presence->pools.count; i++)
        exist &= rados_ioctx_get_pool_name(presence->pools.all[i], name, sizeof(name)) != -ENOENT;
    pthread_mutex_unlock(&presence->pools_lock);
    return exist;
}

bool presence_check_pools(struct rbd_image *image)
{
    if (pools_exist(image->presence))
        return true;
    image->presence->doubts++; /* and no more than that: a clone may have been flattened */
    return false;
}

static void free_pools(const struct pool_list *list)
{
    for (unsigned i = 0; i < list->count; i++)
        rados_ioctx_destroy(list->all[i]);
}

static int add_pool(struct pool_list *list, rados_t rados, int64_t id)
{
    for (unsigned i = 0; i < list->count; i++) {
        if (rados_ioctx_get_id(list->all[i]) == id)
            return 0;
    }
    int rc = list->count < MAX_POOLS ? rados_ioctx_create2(rados, id, &list->all[list->count]) : -E2BIG;
    list->count += rc == 0;
    return rc;
}

static int add_own_pools(struct pool_list *list, const struct rbd_image *image)
{
    return add_pool(list, image->client->rados, rados_ioctx_get_id(image->pool))
               ?: add_pool(list, image->client->rados, rbd_get_data_pool_id(image->handle));
}

static int add_ancestors(struct pool_list *list, rados_t rados, rbd_image_t child, unsigned depth);

static int add_parent(struct pool_list *list, rados_t rados, const rbd_linked_image_spec_t *spec, uint64_t snapshot,
                      unsigned depth)
{
    rados_ioctx_t pool;
    rbd_image_t parent;
    int rc = add_pool(list, rados, spec->pool_id) ?: rados_ioctx_create2(rados, spec->pool_id, &pool);

    if (rc < 0)
        return rc;
    rados_ioctx_set_namespace(pool, spec->pool_namespace);
    if ((rc = rbd_open_by_id_read_only(pool, spec->image_id, &parent, NULL)) == 0) {
        rc = rbd_snap_set_by_id(parent, snapshot)
                 ?: add_pool(list, rados, rbd_get_data_pool_id(parent))
                 ?: add_ancestors(list, rados, parent, depth + 1);
        rbd_close(parent);
    }
    rados_ioctx_destroy(pool);
    return rc;
}

static int add_ancestors(struct pool_list *list, rados_t rados, rbd_image_t child, unsigned depth)
{
    rbd_linked_image_spec_t parent;
    rbd_snap_spec_t snapshot;
    uint64_t overlap, features;
    int rc = rbd_get_features(child, &features) ?: rbd_get_overlap(child, &overlap);

    /* The source of a migration need not be an image at all. */
    if (rc < 0 || overlap == 0 || features & RBD_FEATURE_MIGRATING || depth == MAX_ANCESTORS)
        return rc;
    if ((rc = rbd_get_parent(child, &parent, &snapshot)) == 0) {
        rc = add_parent(list, rados, &parent, snapshot.id, depth);
        rbd_linked_image_spec_cleanup(&parent);
        rbd_snap_spec_cleanup(&snapshot);
    }
    bool flattened_meanwhile = rc == -ENOENT && rbd_get_overlap(child, &overlap) == 0 && overlap == 0;
    return flattened_meanwhile ? 0 : rc;
}

static void adopt_pools(struct presence *presence, const struct pool_list *list)
{
    pthread_mutex_lock(&presence->pools_lock);
    free_pools(&presence->pools);
    presence->pools = *list;
    pthread_mutex_unlock(&presence->pools_lock);
}

static int find_pools(struct presence *presence)
{
    struct rbd_image *image = presence->image;
    struct pool_list list = {0};
    int rc = add_own_pools(&list, image) ?: add_ancestors(&list, image->client->rados, image->handle, 0);

    adopt_pools(presence, &list);
    /* Other errors, such as for a parent that we may not open, say nothing about its being there. */
    return exit_if_fenced(rc) == -ENOENT || !pools_exist(presence) ? -ENOENT : 0;
}

/* librbd moves an image to the trash and marks it there, then looks for watchers, and only then removes objects. */
static bool is_being_removed(const struct rbd_image *image)
{
    uint8_t question[4 + sizeof(image->id)], *at = question;
    char answer[4096];
    uint32_t name_length;

    put_blob(&at, image->id, strlen(image->id));
    int length = exit_if_fenced(rados_exec(image->pool, "rbd_trash", "rbd", "trash_get", (char *)question,
                                           at - question, answer, sizeof(answer)));
    /* A cls::rbd::TrashImageSpec. Without an answer, the state reads as 0. */
    struct reader entry = {(uint8_t *)answer, spdk_max(length, 0)};
    get_bytes(&entry, 1 + 1 + 4 + 1); /* version, length and source */
    get_blob(&entry, &name_length);
    get_bytes(&entry, 2 * 8); /* two times */
    return get_u8(&entry) == TRASH_STATE_REMOVING;
}

/* With the watch in place. A removal that began before it has either its mark in the trash or removed the header. */
static int look_for_image(struct presence *presence)
{
    struct rbd_image *image = presence->image;

    if (is_being_removed(image))
        return -ENOENT;
    return exit_if_fenced(rados_stat(image->pool, image->header_object, NULL, NULL)) ?: find_pools(presence);
}

static int inquire(struct job *job)
{
    struct presence *presence = SPDK_CONTAINEROF(job, struct presence, job);
    struct rbd_image *image = presence->image;
    uint64_t doubts = count_doubts(presence), began_ns = now_ns();
    int age_ms = header_watch_ensure(image), rc = spdk_min(age_ms, 0);

    if (rc == 0 && (presence->known_until_ns == 0 || presence->known_despite != doubts))
        rc = look_for_image(presence);
    if (rc == -ENOENT)
        return job_fail(job, rc, "Cannot find image %s/%s, or a pool that holds its data", image->spec.pool_name,
                        image->spec.rbd_name);
    if (rc == 0) {
        presence->known_until_ns = began_ns + TRUST_NS - spdk_min(age_ms * NS_PER_MS, TRUST_NS);
        presence->known_despite = doubts;
    }
    /* Whoever is waiting will ask again at once. */
    if (presence->known_until_ns < now_ns() + RENEW_AHEAD_NS || rc < 0)
        usleep(RETRY_US);
    return 0;
}

static void inquiry_done(struct job *job)
{
    struct presence *presence = SPDK_CONTAINEROF(job, struct presence, job);

    if (job->rc == -ENOENT)
        presence_declare_gone(presence->image, job->message);
    presence->inquiring = false;
    rbd_image_put(presence->image);
}

static void start_inquiry(struct letter *letter)
{
    struct presence *presence = SPDK_CONTAINEROF(letter, struct presence, letter);

    presence->job = (struct job){.run = inquire, .done = inquiry_done, .cpus = presence->image->client->cpus};
    job_start(&presence->job);
}

bool presence_is_known(struct rbd_image *image)
{
    struct presence *presence = image->presence;
    bool undoubted = presence->known_despite == count_doubts(presence);
    uint64_t until_ns = presence->known_until_ns, now = now_ns();

    if (image->gone)
        return false;
    if ((!undoubted || now + RENEW_AHEAD_NS >= until_ns) && !atomic_exchange(&presence->inquiring, true)) {
        rbd_image_get(image);
        post_to_app_thread(&presence->letter);
    }
    return undoubted && now < until_ns;
}

void presence_declare_gone(struct rbd_image *image, const char *evidence)
{
    assert(spdk_thread_is_app_thread(NULL));
    if (image->gone)
        return;
    SPDK_ERRLOG("%s\n", evidence);
    snprintf(image->error, sizeof(image->error), "%.*s", (int)sizeof(image->error) - 1, evidence);
    image->gone = true;
}

int presence_create(struct rbd_image *image)
{
    struct presence *presence = calloc(1, sizeof(*presence));
    struct pool_list list = {0};

    if (!presence)
        return -ENOMEM;
    image->presence = presence;
    presence->image = image;
    presence->letter.deliver = start_inquiry;
    pthread_mutex_init(&presence->pools_lock, NULL);
    /* Finding the ancestors' pools means opening them, so that waits for the first inquiry. */
    int rc = add_own_pools(&list, image);
    adopt_pools(presence, &list);
    return rc;
}

void presence_destroy(struct rbd_image *image)
{
    if (image->presence)
        free_pools(&image->presence->pools);
    free(image->presence);
}
