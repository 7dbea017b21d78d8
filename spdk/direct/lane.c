#include "direct/lane.h"

#define FETCH_LISTS 251 /* a prime, since reads come in even strides */

/* Shared by all images, so that descriptors do not follow images. */
struct direct_reactor {
    struct osd_queue *queue; /* made for the first direct request */
    struct spdk_interrupt *interrupt;
    struct spdk_poller *poller;
    struct inherited_reads fetches[FETCH_LISTS];
};

static int g_reactors;                     /* its address names the io_device */
static __thread struct osd_queue *t_queue; /* the last that this reactor has started */

static void flush_queue(void *queue)
{
    osd_queue_flush(queue);
}

/* The message arrives when the reactor has read all that the hosts have sent. */
static void wake_reactor(struct osd_queue *queue)
{
    spdk_thread_send_msg(spdk_get_thread(), flush_queue, queue);
}

static int poll_queue(void *queue)
{
    return spdk_fd_group_wait(osd_queue_events(queue), 0) > 0 ? SPDK_POLLER_BUSY : SPDK_POLLER_IDLE;
}

static void destroy_queue(void *queue)
{
    osd_queue_destroy(queue);
}

static void end_queue(struct direct_reactor *reactor)
{
    spdk_interrupt_unregister(&reactor->interrupt);
    spdk_poller_unregister(&reactor->poller);
    if (t_queue == reactor->queue)
        t_queue = NULL;
    /* Behind any flush that is on its way. */
    if (reactor->queue)
        spdk_thread_send_msg(spdk_get_thread(), destroy_queue, reactor->queue);
    reactor->queue = NULL;
}

static bool start_queue(struct direct_reactor *reactor)
{
    if (!(reactor->queue = osd_queue_create(wake_reactor)))
        return false;
    if (spdk_interrupt_mode_is_enabled())
        reactor->interrupt = spdk_interrupt_register_fd_group(osd_queue_events(reactor->queue), "osd");
    else
        reactor->poller = SPDK_POLLER_REGISTER(poll_queue, reactor->queue, 0);
    if (!reactor->interrupt && !reactor->poller)
        end_queue(reactor);
    t_queue = reactor->queue;
    return reactor->queue;
}

static int create_reactor(void *device, void *reactor)
{
    return 0;
}

static void destroy_reactor(void *device, void *reactor)
{
    end_queue(reactor);
}

void direct_init(void)
{
    spdk_io_device_register(&g_reactors, create_reactor, destroy_reactor, sizeof(struct direct_reactor), "direct");
}

void direct_fini(void)
{
    spdk_io_device_unregister(&g_reactors, NULL);
}

struct osd_sender *lane_sender(struct direct_lane *lane, struct ceph_session *session)
{
    if (!lane->sender && (lane->reactor->queue || start_queue(lane->reactor)))
        lane->sender = osd_sender_get(lane->reactor->queue, session, &lane->direct->layout.address);
    return lane->sender;
}

struct inherited_reads *lane_fetches_near(struct direct_lane *lane, uint64_t stretch)
{
    return &lane->reactor->fetches[stretch % FETCH_LISTS];
}

int32_t direct_find_osd(struct direct_image *direct, uint64_t offset)
{
    const struct direct_view *view = direct->published.view;
    struct osd_call call = {&direct->layout.objects, offset >> direct->layout.order};

    return t_queue ? osd_find_primary(t_queue, view->session, &call) : -1;
}

static int create_lane(void *direct, void *context)
{
    struct spdk_io_channel *reactor = spdk_get_io_channel(&g_reactors);

    if (!reactor)
        return -ENOMEM;
    *(struct direct_lane *)context = (struct direct_lane){direct, spdk_get_thread(), spdk_io_channel_get_ctx(reactor)};
    return 0;
}

static void destroy_lane(void *direct, void *context)
{
    struct direct_lane *lane = context;

    assert(lane->writes == 0);
    if (lane->sender)
        osd_sender_put(lane->sender);
    spdk_put_io_channel(spdk_io_channel_from_ctx(lane->reactor));
}

struct direct_lane *direct_lane_open(struct direct_image *direct)
{
    struct spdk_io_channel *channel = spdk_get_io_channel(direct);

    return channel ? spdk_io_channel_get_ctx(channel) : NULL;
}

void direct_lane_close(struct direct_lane *lane)
{
    spdk_put_io_channel(spdk_io_channel_from_ctx(lane));
}

void lanes_register(struct direct_image *direct)
{
    spdk_io_device_register(direct, create_lane, destroy_lane, sizeof(struct direct_lane), "direct image");
}

void lanes_unregister(struct direct_image *direct, void (*done)(void *direct))
{
    spdk_io_device_unregister(direct, done);
}

void lane_end_write(struct direct_lane *lane)
{
    struct spdk_io_channel_iter *drain = lane->drain;

    if (--lane->writes == 0 && drain) {
        lane->drain = NULL;
        spdk_for_each_channel_continue(drain, 0);
    }
}

static void drain_lane(struct spdk_io_channel_iter *iterator)
{
    struct direct_lane *lane = spdk_io_channel_get_ctx(spdk_io_channel_iter_get_channel(iterator));

    assert(!lane->drain);
    if (lane->writes)
        lane->drain = iterator;
    else
        spdk_for_each_channel_continue(iterator, 0);
}

void lanes_drain(struct direct_image *direct, spdk_channel_for_each_cpl done)
{
    spdk_for_each_channel(direct, drain_lane, direct, done);
}

static void pass_lane(struct spdk_io_channel_iter *iterator)
{
    spdk_for_each_channel_continue(iterator, 0);
}

static void free_after_pass(struct spdk_io_channel_iter *iterator, int status)
{
    free(spdk_io_channel_iter_get_ctx(iterator));
}

void lanes_free_later(struct direct_image *direct, const void *memory)
{
    spdk_for_each_channel(direct, pass_lane, (void *)memory, free_after_pass);
}
