/*
 * Keeps an image's gate true to what happens to the image. Events come from any thread: each sets a flag, voids the
 * grant and pokes the app thread, where settle() does the most urgent thing that is due, one at a time.
 */
#include "direct/gate.h"

#define MAX_LOCK_ATTEMPTS 100

static void settle(struct rbd_image *image);

static struct rbd_image *image_of_job(struct job *job)
{
    return SPDK_CONTAINEROF(job, struct rbd_image, direct.job);
}

static void on_poke(struct letter *letter)
{
    struct rbd_image *image = SPDK_CONTAINEROF(letter, struct rbd_image, direct.poke);

    image->direct.poked = false;
    settle(image);
}

void gate_poke(struct rbd_image *image)
{
    if (!atomic_exchange(&image->direct.poked, true))
        post_to_app_thread(&image->direct.poke);
}

void gate_disturb(struct rbd_image *image)
{
    image->direct.disturbances++;
    gate_poke(image);
}

void direct_header_changed(struct rbd_image *image)
{
    if (image->direct.enabled) {
        image->direct.header_changes++;
        gate_disturb(image);
    }
}

struct owed_ack {
    uint64_t notify_id, watch;
    SLIST_ENTRY(owed_ack) link;
};

void gate_acknowledge_when_drained(struct rbd_image *image, uint64_t notify_id, uint64_t watch)
{
    struct direct_gate *gate = &image->direct;
    struct owed_ack *ack;

    pthread_mutex_lock(&gate->acks_lock);
    gate_disturb(image);
    if (!gate->may_be_writing) {
        acknowledge_notice(image, notify_id, watch);
    } else if ((ack = malloc(sizeof(*ack)))) {
        *ack = (struct owed_ack){notify_id, watch};
        SLIST_INSERT_HEAD(&gate->owed_acks, ack, link);
    }
    pthread_mutex_unlock(&gate->acks_lock);
}

void gate_complete_when_drained(struct rbd_io *io)
{
    struct direct_gate *gate = &io->lane->image->direct;

    pthread_mutex_lock(&gate->acks_lock);
    bool draining = gate->may_be_writing && gate->granted_stamp != gate->disturbances;
    if (draining)
        STAILQ_INSERT_TAIL(&gate->owed_completions, io, direct.link);
    pthread_mutex_unlock(&gate->acks_lock);
    if (!draining)
        mailbox_post(io->lane->reactor->completions, &io->completion);
}

static void set_may_be_writing(struct rbd_image *image, bool value)
{
    struct direct_gate *gate = &image->direct;
    struct owed_ack *ack;
    struct rbd_io *io;

    pthread_mutex_lock(&gate->acks_lock);
    gate->may_be_writing = value;
    while ((ack = SLIST_FIRST(&gate->owed_acks))) {
        SLIST_REMOVE_HEAD(&gate->owed_acks, link);
        acknowledge_notice(image, ack->notify_id, ack->watch);
        free(ack);
    }
    while ((io = STAILQ_FIRST(&gate->owed_completions))) {
        STAILQ_REMOVE_HEAD(&gate->owed_completions, direct.link);
        mailbox_post(io->lane->reactor->completions, &io->completion);
    }
    pthread_mutex_unlock(&gate->acks_lock);
}

static void on_quiesce(void *arg)
{
    struct rbd_image *image = arg;

    image->direct.quiesced = true;
    image->direct.disturbances++;
    image->direct.quiesce_unanswered = true; /* last, since settle() answers as soon as it sees no grant */
    gate_poke(image);
}

static void on_unquiesce(void *arg)
{
    struct rbd_image *image = arg;

    image->direct.quiesced = false;
    gate_poke(image);
}

static void begin(struct rbd_image *image, typeof(image->direct.activity) activity)
{
    rbd_image_get(image);
    image->direct.activity = activity;
}

static void end(struct rbd_image *image)
{
    image->direct.activity = GATE_IDLE;
    settle(image);
    rbd_image_put(image);
}

static void start_job(struct rbd_image *image, int (*run)(struct job *), void (*done)(struct job *))
{
    image->direct.job = (struct job){.run = run, .done = done, .cpus = image->client->cpus};
    job_start(&image->direct.job);
}

static void grant_drained(struct write_drain *drain)
{
    struct rbd_image *image = SPDK_CONTAINEROF(drain, struct rbd_image, direct.drain);

    free_grant(image->direct.spare_grant);
    image->direct.spare_grant = NULL;
    image->direct.writes_without_grant = 0;
    set_may_be_writing(image, false);
    end(image);
}

static void retire_grant(struct rbd_image *image)
{
    image->direct.disturbances++;
    image->direct.spare_grant = atomic_exchange(&image->direct.grant, NULL);
    begin(image, GATE_DRAINING);
    image->direct.drain = (struct write_drain){0, UINT64_MAX, grant_drained};
    drain_direct_writes(image, &image->direct.drain);
}

static void adopt_inspection(struct direct_gate *gate)
{
    const struct inspection *found = &gate->inspection;

    object_bits_clear(&gate->absent);
    gate->wants_grant = !found->obstacle && !found->write_obstacle;
    if (found->obstacle)
        return;
    gate->session = found->session;
    gate->size_bytes = found->size_bytes;
    gate->has_parent = found->has_parent;
    gate->readable_at = found->header_changes;
}

static int run_inspection(struct job *job)
{
    struct rbd_image *image = image_of_job(job);

    inspect_image(image, &image->direct.next_inspection);
    return 0;
}

static void inspected(struct job *job)
{
    struct rbd_image *image = image_of_job(job);

    if (job->rc == 0) {
        image->direct.inspection = image->direct.next_inspection;
        adopt_inspection(&image->direct);
    }
    end(image);
}

static int run_yield(struct job *job)
{
    yield_lock(image_of_job(job));
    return 0;
}

static void yielded(struct job *job)
{
    end(image_of_job(job));
}

static void resume_request(struct letter *letter)
{
    struct rbd_io *io = SPDK_CONTAINEROF(letter, struct rbd_io, completion);

    io->direct.resume(io, io->result);
}

static int run_acquisition(struct job *job)
{
    return take_lock(image_of_job(job));
}

static void acquired(struct job *job)
{
    struct rbd_image *image = image_of_job(job);
    struct rbd_io *io;

    while ((io = STAILQ_FIRST(&image->direct.awaiting_lock))) {
        STAILQ_REMOVE_HEAD(&image->direct.awaiting_lock, direct.link);
        io->result = job->rc;
        io->completion.deliver = resume_request;
        mailbox_post(io->lane->reactor->completions, &io->completion);
    }
    end(image);
}

static void await_lock(struct letter *letter)
{
    struct rbd_io *io = SPDK_CONTAINEROF(letter, struct rbd_io, completion);
    struct rbd_image *image = io->lane->image;

    STAILQ_INSERT_TAIL(&image->direct.awaiting_lock, io, direct.link);
    image->direct.disturbances++;
    settle(image);
}

bool direct_retry_with_lock(struct rbd_io *io, void (*resume)(struct rbd_io *io, int result))
{
    /* EROFS has other causes, such as a demoted mirror, which no number of attempts would cure. */
    if (!io->lane->image->direct.lock_is_ours_to_take || io->direct.lock_attempts++ == MAX_LOCK_ATTEMPTS)
        return false;
    io->direct.resume = resume;
    io->completion.deliver = await_lock;
    post_to_app_thread(&io->completion);
    return true;
}

static bool may_grant(const struct rbd_image *image)
{
    const struct direct_gate *gate = &image->direct;

    return image->serving && gate->wants_grant && gate->readable_at == gate->header_changes && !gate->quiesced &&
           !gate->lock_requested && !gate->watch_broken && STAILQ_EMPTY(&gate->awaiting_lock);
}

static int run_grant(struct job *job)
{
    struct rbd_image *image = image_of_job(job);

    image->direct.spare_grant = make_grant(image);
    return 0;
}

/* An event before the grant got its stamp shows in may_grant(), and a later one in the stamp. */
static void grant_made(struct job *job)
{
    struct rbd_image *image = image_of_job(job);
    struct direct_gate *gate = &image->direct;
    struct write_grant *grant = gate->spare_grant;

    gate->spare_grant = NULL;
    gate->writes_without_grant = 0;
    if (grant && !image->closing && may_grant(image)) {
        object_bits_clear(&gate->absent);
        gate->granted_stamp = grant->stamp;
        gate->granted_snapshot = grant->snaps->sequence;
        set_may_be_writing(image, true);
        gate->grant = grant;
    } else {
        free_grant(grant);
    }
    end(image);
}

static void start_what_is_due(struct rbd_image *image)
{
    struct direct_gate *gate = &image->direct;

    if (gate->grant) {
        if (!gate_grant(gate))
            retire_grant(image);
    } else if (gate->lock_requested || gate->watch_broken) {
        begin(image, GATE_LOCKING);
        start_job(image, run_yield, yielded);
    } else if (!STAILQ_EMPTY(&gate->awaiting_lock)) {
        begin(image, GATE_LOCKING);
        start_job(image, run_acquisition, acquired);
    } else if (gate->inspection.header_changes != gate->header_changes) {
        begin(image, GATE_INSPECTING);
        start_job(image, run_inspection, inspected);
    } else if (gate->writes_without_grant >= WRITES_BEFORE_GRANT && may_grant(image)) {
        begin(image, GATE_LOCKING);
        start_job(image, run_grant, grant_made);
    }
}

static void settle(struct rbd_image *image)
{
    struct direct_gate *gate = &image->direct;

    /* A closing image has no I/O left, and closing waits for the answers below. */
    if (image->closing)
        set_may_be_writing(image, false);
    if (!gate->may_be_writing && atomic_exchange(&gate->quiesce_unanswered, false))
        rbd_quiesce_complete(image->handle, gate->quiesce_watch, 0);
    if (gate->after_withdrawal && gate->activity != GATE_LOCKING) {
        job_start(gate->after_withdrawal);
        gate->after_withdrawal = NULL;
    }
    if (gate->activity == GATE_IDLE && !image->closing && image->bdev.ctxt)
        start_what_is_due(image);
}

void direct_open(struct rbd_image *image)
{
    struct direct_gate *gate = &image->direct;

    gate->poke.deliver = on_poke;
    STAILQ_INIT(&gate->awaiting_lock);
    STAILQ_INIT(&gate->owed_completions);
    pthread_mutex_init(&gate->acks_lock, NULL);
    gate->header_changes = 1;
    if (!image->spec.direct) {
        gate->inspection.obstacle = "direct_path is off";
    } else if (image->spec.encryption.count) {
        gate->inspection.obstacle = "the image is encrypted";
    } else if (read_geometry(image) < 0 ||
               rbd_quiesce_watch(image->handle, on_quiesce, on_unquiesce, image, &gate->quiesce_watch) < 0) {
        gate->inspection.obstacle = "the image has the old format, or names that are too long";
    } else {
        gate->enabled = true;
        gate->absent = object_bits_create(image->size_bytes, gate->order);
        inspect_image(image, &gate->inspection);
        adopt_inspection(gate);
    }
}

void direct_close(struct rbd_image *image)
{
    struct direct_gate *gate = &image->direct;

    if (!gate->enabled)
        return;
    stop_watching_header(image);
    rbd_quiesce_unwatch(image->handle, gate->quiesce_watch);
    free_grant(gate->grant);
    free(gate->absent.words);
}

void direct_settle(struct rbd_image *image)
{
    if (image->direct.enabled)
        settle(image);
}

void direct_serve(struct rbd_image *image)
{
    struct direct_gate *gate = &image->direct;

    if (!gate->enabled)
        return;
    object_bits_clear(&gate->absent);
    gate->writes_without_grant = 0;
    if (gate->inspection.failed) {
        gate->header_changes++;
        settle(image);
    }
}

void direct_withdraw(struct rbd_image *image, struct job *then)
{
    if (!image->direct.enabled) {
        job_start(then);
        return;
    }
    image->direct.disturbances++;
    image->direct.after_withdrawal = then;
    settle(image);
}

const char *direct_describe(struct rbd_image *image, bool *direct)
{
    const struct direct_gate *gate = &image->direct;
    const char *obstacle = gate->inspection.obstacle;
    const struct ceph_map *map = NULL;

    if (!obstacle) {
        ceph_map_refresh(gate->session, &map);
        obstacle = ceph_find_pool(map, gate->objects.pool)->obstacle;
        ceph_map_release(map);
    }
    if (!obstacle && osd_queues_are_refused())
        obstacle = "an OSD refuses msgr2.1 in CRC mode (ms_service_mode)";
    *direct = !obstacle;
    return obstacle ?: gate->inspection.write_obstacle ?: "";
}
