/* Keeps an image's view and grant true, on the app thread: it feeds the gate its events and carries its actions out. */
#include "spdk/util.h"

#include "direct/barrier.h"
#include "direct/inspect.h"
#include "direct/lane.h"
#include "direct/lock.h"

struct keeper {
    struct direct_image *direct;
    struct gate gate;
    uint64_t update_watch, quiesce_watch;
    struct rbd_request_queue awaiting_lock;
    STAILQ_HEAD(, job) awaiting_release;

    /* The slow action's, and its job's while that runs. */
    struct job job;
    struct direct_view *found;
    struct write_grant *spare_grant; /* being made, or being drained */
};

static void step(struct keeper *keeper, enum gate_event event);

static struct keeper *keeper_of(struct job *job)
{
    return SPDK_CONTAINEROF(job, struct keeper, job);
}

static void take_signals(struct keeper *keeper)
{
    struct direct_image *direct = keeper->direct;
    unsigned events = atomic_exchange(&direct->signals.events, 0);

    for (enum gate_event event = 0; event < GATE_EVENT_COUNT; event++) {
        /* That signal may be about an earlier grant. */
        if (events & 1u << event && !(event == GATE_GRANT_VOIDED && valid_grant(direct)))
            step(keeper, event);
    }
}

static void on_signals(struct letter *letter)
{
    struct direct_image *direct = SPDK_CONTAINEROF(letter, struct direct_image, signals.letter);

    direct->signals.posted = false;
    /* While the image is being opened, the keeper is the opening job's. direct_start() takes the signals then. */
    if (direct->signals.heeded)
        take_signals(direct->keeper);
}

/* What happened during a slow action counts before its outcome. */
static void end_slow_action(struct keeper *keeper, enum gate_event outcome)
{
    take_signals(keeper);
    step(keeper, outcome);
}

static enum gate_event outcome_of(const struct direct_view *view)
{
    if (!view || view->failed)
        return GATE_INSPECTION_FAILED;
    return view->obstacle || view->write_obstacle ? GATE_FOUND_UNWRITABLE : GATE_FOUND_WRITABLE;
}

static int run_inspection(struct job *job)
{
    keeper_of(job)->found = inspect_image(keeper_of(job)->direct);
    return 0;
}

static void inspected(struct job *job)
{
    struct keeper *keeper = keeper_of(job);
    struct direct_image *direct = keeper->direct;
    const struct direct_view *view = keeper->found;

    keeper->found = NULL;
    if (view)
        lanes_free_later(direct, atomic_exchange(&direct->published.view, view));
    end_slow_action(keeper, outcome_of(view));
}

static int run_yield(struct job *job)
{
    lock_yield(keeper_of(job)->direct);
    return 0;
}

static void yielded(struct job *job)
{
    end_slow_action(keeper_of(job), GATE_YIELDED);
}

static int run_acquisition(struct job *job)
{
    return lock_acquire(keeper_of(job)->direct);
}

static void acquired(struct job *job)
{
    end_slow_action(keeper_of(job), GATE_ACQUIRED);
}

static int run_grant(struct job *job)
{
    keeper_of(job)->spare_grant = lock_make_grant(keeper_of(job)->direct);
    return 0;
}

static void grant_made(struct job *job)
{
    struct keeper *keeper = keeper_of(job);
    struct direct_image *direct = keeper->direct;

    direct->published.grant_failed = !keeper->spare_grant;
    end_slow_action(keeper, keeper->spare_grant ? GATE_GRANT_MADE : GATE_GRANT_FAILED);
    if (direct->published.grant && !valid_grant(direct))
        step(keeper, GATE_GRANT_VOIDED);
}

static void drained(struct spdk_io_channel_iter *iterator, int status)
{
    struct direct_image *direct = spdk_io_channel_iter_get_ctx(iterator);

    end_slow_action(direct->keeper, GATE_DRAINED);
}

static void lanes_gone(void *direct)
{
    rbd_image_put(((struct direct_image *)direct)->image);
}

static void start_job(struct keeper *keeper, int (*run)(struct job *), void (*done)(struct job *))
{
    keeper->job = (struct job){.run = run, .done = done, .cpus = keeper->direct->image->client->cpus};
    job_start(&keeper->job);
}

static void answer_requests(struct keeper *keeper, int result)
{
    struct rbd_request *request;

    while ((request = STAILQ_FIRST(&keeper->awaiting_lock))) {
        STAILQ_REMOVE_HEAD(&keeper->awaiting_lock, entry);
        request->result = result;
        rbd_request_send_home(request);
    }
}

static void start_waiting_jobs(struct keeper *keeper)
{
    struct job *job;

    while ((job = STAILQ_FIRST(&keeper->awaiting_release))) {
        STAILQ_REMOVE_HEAD(&keeper->awaiting_release, entry);
        job_start(job);
    }
}

static void act(struct keeper *keeper, enum gate_action action)
{
    struct direct_image *direct = keeper->direct;

    switch (action) {
    case GATE_PUBLISH_GRANT:
        barrier_arm(direct, keeper->spare_grant);
        direct->published.grant = keeper->spare_grant;
        keeper->spare_grant = NULL;
        return;
    case GATE_DISCARD_GRANT:
        free_grant(keeper->spare_grant);
        keeper->spare_grant = NULL;
        direct->signals.requests_without_grant = 0;
        return;
    case GATE_LIFT_BARRIER:
        return barrier_lift(direct);
    case GATE_ANSWER_QUIESCE:
        return rbd_quiesce_complete(direct->image->handle, keeper->quiesce_watch, 0);
    case GATE_RESUME_REQUESTS:
        return answer_requests(keeper, keeper->job.rc);
    case GATE_FAIL_REQUESTS:
        return answer_requests(keeper, -EWITHDRAWN);
    case GATE_ALLOW_RELEASE:
        return start_waiting_jobs(keeper);
    case GATE_DRAIN:
        direct->signals.disturbances++;
        keeper->spare_grant = atomic_exchange(&direct->published.grant, NULL);
        return lanes_drain(direct, drained);
    case GATE_YIELD:
        return start_job(keeper, run_yield, yielded);
    case GATE_ACQUIRE:
        return start_job(keeper, run_acquisition, acquired);
    case GATE_INSPECT:
        return start_job(keeper, run_inspection, inspected);
    case GATE_MAKE_GRANT:
        return start_job(keeper, run_grant, grant_made);
    case GATE_FINISH:
        return lanes_unregister(direct, lanes_gone);
    }
}

static void step(struct keeper *keeper, enum gate_event event)
{
    assert(spdk_thread_is_app_thread(NULL));
    for (unsigned actions = gate_step(&keeper->gate, event); actions; actions &= actions - 1)
        act(keeper, actions & -actions);
}

static void on_update(void *direct)
{
    direct_header_changed(direct);
}

static void on_quiesce(void *direct)
{
    direct_disturb(direct, GATE_QUIESCED);
}

static void on_unquiesce(void *direct)
{
    direct_signal(direct, GATE_UNQUIESCED);
}

static void free_direct(struct direct_image *direct)
{
    barrier_destroy(direct->barrier);
    ancestry_free(&direct->ancestry);
    free(direct->published.trimmed.words);
    free(direct->keeper);
    free(direct);
}

static struct direct_image *create_direct(struct rbd_image *image, const struct direct_layout *layout)
{
    static const struct direct_view UNSEEN = {.obstacle = "the image's header has yet to be read", .failed = true};
    struct direct_image *direct = calloc(1, sizeof(*direct));
    struct direct_view *view = malloc(sizeof(*view));

    if (direct) {
        direct->keeper = calloc(1, sizeof(*direct->keeper));
        direct->barrier = barrier_create();
    }
    if (!direct || !view || !direct->keeper || !direct->barrier) {
        if (direct)
            free_direct(direct);
        free(view);
        return NULL;
    }
    *view = UNSEEN;
    direct->image = image;
    direct->layout = *layout;
    direct->published.view = view;
    if (image->is_clone)
        direct->published.trimmed = object_bits_create(image->size_bytes, layout->order);
    STAILQ_INIT(&direct->holes.waiting);
    STAILQ_INIT(&direct->holes.batch);
    direct->signals.letter.deliver = on_signals;
    direct->keeper->direct = direct;
    STAILQ_INIT(&direct->keeper->awaiting_lock);
    STAILQ_INIT(&direct->keeper->awaiting_release);
    return direct;
}

struct direct_image *direct_open(struct rbd_image *image, bool exclusive, bool read_only, const char **obstacle)
{
    struct direct_layout layout = {0};
    struct direct_image *direct = NULL;

    if (image->spec.encryption.count)
        *obstacle = "the image is encrypted";
    else if (inspect_layout(image, &layout) < 0)
        *obstacle = "the image has the old format, or names that are too long";
    else if (!(direct = create_direct(image, &layout)))
        *obstacle = "memory ran short when the image was opened";
    if (!direct)
        return NULL;
    lock_init(direct, exclusive, read_only);
    /* These only add to lists in librbd, and cannot fail. */
    rbd_update_watch(image->handle, &direct->keeper->update_watch, on_update, direct);
    rbd_quiesce_watch(image->handle, on_quiesce, on_unquiesce, direct, &direct->keeper->quiesce_watch);
    struct direct_view *view = inspect_image(direct);
    if (view)
        free((void *)atomic_exchange(&direct->published.view, view));
    return direct;
}

void direct_close(struct direct_image *direct)
{
    rbd_update_unwatch(direct->image->handle, direct->keeper->update_watch);
    header_watch_end(direct->image);
    rbd_quiesce_unwatch(direct->image->handle, direct->keeper->quiesce_watch);
}

void direct_free(struct direct_image *direct)
{
    assert(direct->keeper->gate.phase == GATE_FINISHED);
    free((void *)direct->published.view);
    free_direct(direct);
}

void direct_start(struct direct_image *direct)
{
    rbd_image_get(direct->image);
    lanes_register(direct);
    direct->signals.heeded = true;
    end_slow_action(direct->keeper, outcome_of(direct->published.view));
    step(direct->keeper, GATE_STARTED);
}

void direct_stop(struct direct_image *direct)
{
    step(direct->keeper, GATE_STOPPED);
}

void direct_serve(struct direct_image *direct)
{
    direct->loader.distrusts_map = false;
    direct->signals.requests_without_grant = 0;
    step(direct->keeper, GATE_SERVED);
}

void direct_withdraw(struct direct_image *direct)
{
    step(direct->keeper, GATE_WITHDRAWN);
}

void direct_when_lock_is_unused(struct direct_image *direct, struct job *job)
{
    STAILQ_INSERT_TAIL(&direct->keeper->awaiting_release, job, entry);
    step(direct->keeper, GATE_RELEASE_WANTED);
}

static struct keeper **keeper_slot(struct rbd_request *request)
{
    return (struct keeper **)request->engine_state;
}

static void request_needs_lock(struct letter *letter)
{
    struct rbd_request *request = SPDK_CONTAINEROF(letter, struct rbd_request, letter);
    struct keeper *keeper = *keeper_slot(request);

    STAILQ_INSERT_TAIL(&keeper->awaiting_lock, request, entry);
    step(keeper, GATE_LOCK_NEEDED);
}

bool direct_await_lock(struct direct_lane *lane, struct rbd_request *request)
{
    if (!lane->direct->lock.by_hand)
        return false;
    *keeper_slot(request) = lane->direct->keeper;
    request->letter.deliver = request_needs_lock;
    post_to_app_thread(&request->letter);
    return true;
}

const char *direct_describe(struct direct_image *direct, bool *reads_go_direct)
{
    const struct direct_view *view = direct->published.view;
    const char *obstacle = view->obstacle;
    const struct ceph_map *map = NULL;

    if (!obstacle) {
        ceph_map_refresh(view->session, &map);
        obstacle = ceph_find_pool(map, direct->layout.objects.pool)->obstacle;
        ceph_map_release(map);
    }
    if (!obstacle && osd_queues_are_refused())
        obstacle = "an OSD requires a feature that we lack, or accepts msgr2.1 in no mode of ms_client_mode";
    *reads_go_direct = !obstacle;
    return obstacle ?: view->write_obstacle ?: "";
}
