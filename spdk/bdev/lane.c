#include "bdev/lane.h"

#include "util/clock.h"

static void (*g_on_alarm)(void *reactor); /* its address names the reactors' io_device */
static pthread_mutex_t g_lanes_lock = PTHREAD_MUTEX_INITIALIZER;

static struct lane *lane_at(struct spdk_io_channel_iter *iterator)
{
    return spdk_io_channel_get_ctx(spdk_io_channel_iter_get_channel(iterator));
}

void lane_note_answer(struct lane *lane)
{
    struct drain *drain;

    assert(lane->admitted > 0);
    if (--lane->admitted > 0)
        return;
    while ((drain = SLIST_FIRST(&lane->drains))) {
        SLIST_REMOVE_HEAD(&lane->drains, entry);
        spdk_for_each_channel_continue(drain->iterator, 0);
    }
}

static void swap_cohorts_if_due(struct sent_commands *sent)
{
    if (sent->count[!sent->joining] > 0)
        return;
    atomic_store_explicit(&sent->since_ms, sent->count[sent->joining] ? coarse_now_ms() : 0, memory_order_relaxed);
    sent->joining = !sent->joining;
}

void lane_note_sent(struct rbd_io *io)
{
    struct sent_commands *sent = &io->lane->sent;

    io->cohort = sent->joining;
    sent->count[io->cohort]++;
    swap_cohorts_if_due(sent);
}

void lane_note_returned(struct rbd_io *io)
{
    struct sent_commands *sent = &io->lane->sent;

    assert(sent->count[io->cohort] > 0);
    sent->count[io->cohort]--;
    swap_cohorts_if_due(sent);
}

bool lanes_have_command_from_before(struct rbd_bdev *rbd, uint64_t time_ms)
{
    struct lane *lane;
    bool found = false;

    pthread_mutex_lock(&g_lanes_lock);
    LIST_FOREACH (lane, &rbd->lanes, entry) {
        uint64_t since_ms = atomic_load_explicit(&lane->sent.since_ms, memory_order_relaxed);

        found |= since_ms && since_ms < time_ms;
    }
    pthread_mutex_unlock(&g_lanes_lock);
    return found;
}

static void drain_lane(struct spdk_io_channel_iter *iterator)
{
    struct drain *drain = spdk_io_channel_iter_get_ctx(iterator);
    struct lane *lane = lane_at(iterator);

    drain->iterator = iterator;
    if (lane->admitted)
        SLIST_INSERT_HEAD(&lane->drains, drain, entry);
    else
        spdk_for_each_channel_continue(iterator, 0);
}

static void lanes_drained(struct spdk_io_channel_iter *iterator, int status)
{
    struct drain *drain = spdk_io_channel_iter_get_ctx(iterator);

    drain->done(drain);
}

void lanes_wait_until_empty(struct rbd_bdev *rbd, struct drain *drain)
{
    spdk_for_each_channel(&rbd->lanes, drain_lane, drain, lanes_drained);
}

static void visit_lane(struct spdk_io_channel_iter *iterator)
{
    void (*visit)(struct lane *) = spdk_io_channel_iter_get_ctx(iterator);

    visit(lane_at(iterator));
    spdk_for_each_channel_continue(iterator, 0);
}

static void lanes_visited(struct spdk_io_channel_iter *iterator, int status)
{
}

void lanes_visit(struct rbd_bdev *rbd, void (*visit)(struct lane *lane))
{
    if (!rbd->closing)
        spdk_for_each_channel(&rbd->lanes, visit_lane, visit, lanes_visited);
}

static void add_counters(struct rbd_counters *sum, const struct rbd_counters *part)
{
    counter_add(&sum->librbd_ios, part->librbd_ios);
    counter_add(&sum->direct_ios, part->direct_ios);
    counter_add(&sum->waiting, part->waiting);
    counter_add(&sum->changes, part->changes);
    for (int direction = 0; direction < DIRECTION_COUNT; direction++) {
        for (int i = 0; i < LATENCY_BUCKETS; i++)
            counter_add(&sum->latency[direction][i], part->latency[direction][i]);
    }
}

/* Reads the reactors' counters as they run, since a message for each lane would be slow. */
void lanes_sum_counters(struct rbd_bdev *rbd, struct rbd_counters *sum)
{
    struct lane *lane;

    pthread_mutex_lock(&g_lanes_lock);
    *sum = rbd->closed_lanes;
    LIST_FOREACH (lane, &rbd->lanes, entry)
        add_counters(sum, &lane->counters);
    pthread_mutex_unlock(&g_lanes_lock);
}

static int create_lane(void *lanes, void *context)
{
    struct rbd_bdev *rbd = SPDK_CONTAINEROF(lanes, struct rbd_bdev, lanes);
    struct spdk_io_channel *reactor = spdk_get_io_channel(&g_on_alarm);
    struct lane *lane = context;

    if (!reactor)
        return -ENOMEM;
    *lane = (struct lane){rbd, spdk_get_thread(), spdk_io_channel_get_ctx(reactor)};
    if (rbd->direct && !(lane->direct = direct_lane_open(rbd->direct))) {
        spdk_put_io_channel(reactor);
        return -ENOMEM;
    }
    TAILQ_INIT(&lane->waiting);
    TAILQ_INIT(&lane->awaiting_share);
    for (int direction = 0; direction < DIRECTION_COUNT; direction++)
        TAILQ_INIT(&lane->throttled[direction]);
    pthread_mutex_lock(&g_lanes_lock);
    LIST_INSERT_HEAD(&rbd->lanes, lane, entry);
    pthread_mutex_unlock(&g_lanes_lock);
    return 0;
}

static void destroy_lane(void *lanes, void *context)
{
    struct lane *lane = context;

    assert(lane->admitted == 0);
    pthread_mutex_lock(&g_lanes_lock);
    add_counters(&lane->rbd->closed_lanes, &lane->counters);
    LIST_REMOVE(lane, entry);
    pthread_mutex_unlock(&g_lanes_lock);
    if (lane->is_throttled)
        LIST_REMOVE(lane, throttled_entry);
    if (lane->direct)
        direct_lane_close(lane->direct);
    spdk_put_io_channel(spdk_io_channel_from_ctx(lane->reactor));
}

void lanes_open(struct rbd_bdev *rbd)
{
    spdk_io_device_register(&rbd->lanes, create_lane, destroy_lane, sizeof(struct lane), rbd->spec.name);
}

void lanes_close(struct rbd_bdev *rbd, void (*done)(void *lanes))
{
    spdk_io_device_unregister(&rbd->lanes, done);
}

static void destroy_reactor(void *device, void *context)
{
    struct reactor *reactor = context;

    if (reactor->alarm)
        alarm_close(reactor->alarm);
    if (reactor->mailbox)
        mailbox_close(reactor->mailbox);
}

static int create_reactor(void *device, void *context)
{
    struct reactor *reactor = context;

    *reactor = (struct reactor){mailbox_open(), alarm_open(g_on_alarm, reactor)};
    TAILQ_INIT(&reactor->awaiting_proof);
    if (reactor->mailbox && reactor->alarm)
        return 0;
    destroy_reactor(device, reactor);
    return -ENOMEM;
}

void lanes_init(void (*on_alarm)(void *reactor))
{
    g_on_alarm = on_alarm;
    spdk_io_device_register(&g_on_alarm, create_reactor, destroy_reactor, sizeof(struct reactor), "rbd");
}

void lanes_fini(void)
{
    spdk_io_device_unregister(&g_on_alarm, NULL);
}
