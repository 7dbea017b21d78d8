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
#define TRASH_STATE_REMOVING 2

struct presence {
    struct rbd_image *image;

    /* Any thread. Presence is known until that time, unless there has been a doubt or a broken watch since. */
    _Atomic uint64_t known_until_ns, known_despite, doubts;
    atomic_bool inquiring;

    pthread_mutex_t lineage_lock; /* reactors never take it */
    struct lineage lineage;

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
    pthread_mutex_lock(&presence->lineage_lock);
    bool exist = lineage_exists(&presence->lineage);
    pthread_mutex_unlock(&presence->lineage_lock);
    return exist;
}

bool presence_check_pools(struct rbd_image *image)
{
    bool exist = pools_exist(image->presence);

    if (!exist)
        image->presence->doubts++; /* and no more than that: a clone may have been flattened */
    return exist;
}

static int renew_lineage(struct presence *presence)
{
    struct rbd_image *image = presence->image;
    struct lineage found;
    int rc = lineage_read(&found, image->client->rados, image->pool, image->id);

    if (rc == 0) {
        pthread_mutex_lock(&presence->lineage_lock);
        struct lineage old = presence->lineage;
        presence->lineage = found;
        found = old;
        pthread_mutex_unlock(&presence->lineage_lock);
    }
    lineage_free(&found);
    return rc;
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
    int rc = exit_if_fenced(rados_stat(image->pool, image->header_object, NULL, NULL));
    return rc == 0 && !pools_exist(presence) ? renew_lineage(presence) : rc;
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

int presence_create(struct rbd_image *image, struct lineage *lineage)
{
    struct presence *presence = calloc(1, sizeof(*presence));

    if (!presence)
        return -ENOMEM;
    image->presence = presence;
    presence->image = image;
    presence->letter.deliver = start_inquiry;
    pthread_mutex_init(&presence->lineage_lock, NULL);
    presence->lineage = *lineage;
    lineage->count = 0;
    return 0;
}

void presence_destroy(struct rbd_image *image)
{
    if (image->presence)
        lineage_free(&image->presence->lineage);
    free(image->presence);
}
