#include "rbd/watch.h"

#include "ceph/operations.h"
#include "msgr/wire.h"
#include "rbd/fenced.h"

/* The least that an OSD takes. */
#define ANSWER_TIMEOUT_MS 1000
/* A flatten's. Those before it are about the lock, the header, and operations that are running. */
#define FIRST_OPERATION_NOTICE 6

struct header_watch {
    _Atomic(struct header_listener *) listener;
    _Atomic uint64_t breaks;
    atomic_bool broken;

    pthread_mutex_t lock; /* held across calls to Ceph, so only jobs take it */
    uint64_t handle;      /* 0 while there is no watch */
};

/* With no payload, since librbd's own watch gives the answer. */
void header_watch_acknowledge(struct rbd_image *image, const struct notice *notice)
{
    rados_notify_ack(image->pool, image->header_object, notice->id, notice->watch_handle, NULL, 0);
}

int header_call_watchers(rados_ioctx_t pool, const char *header, uint32_t timeout_ms, char **reply, size_t *length)
{
    /* librbd's notice: version, oldest compatible version, length and an operation. It ignores an unknown one. */
    static const char NOTICE[] = {1, 1, 4, 0, 0, 0, 0x7f, 0x7f, 0, 0};

    return rados_notify2(pool, header, NOTICE, sizeof(NOTICE), timeout_ms, reply, length);
}

bool header_watchers_answer(struct rbd_image *image)
{
    return header_call_watchers(image->pool, image->header_object, ANSWER_TIMEOUT_MS, NULL, NULL) == 0;
}

void header_allow_restarts(struct rbd_image *image)
{
    ceph_forget_cancelled_operations(image->handle);
    ceph_forget_cancelled_operations(image->io_handle);
}

static void on_notice(void *arg, uint64_t id, uint64_t handle, uint64_t notifier, void *data, size_t length)
{
    struct rbd_image *image = arg;
    struct header_listener *listener = image->watch->listener;
    struct reader payload = {data, length};

    get_bytes(&payload, 1 + 1 + 4); /* version and length */
    struct notice notice = {get_u32(&payload), notifier == rados_get_instance_id(image->client->rados), id, handle};
    /* Old clients announce a change of the header with an empty notice. */
    if (payload.failed)
        notice.type = NOTICE_HEADER_UPDATE;
    /* If librbd has refused this request already, it comes again. */
    if (notice.type >= FIRST_OPERATION_NOTICE)
        header_allow_restarts(image);
    if (listener)
        listener->notice(listener, &notice);
    else
        header_watch_acknowledge(image, &notice);
}

static void note_break(struct header_watch *watch)
{
    struct header_listener *listener = watch->listener;

    watch->broken = true;
    watch->breaks++;
    if (listener)
        listener->broken(listener);
}

static void on_error(void *arg, uint64_t handle, int error)
{
    note_break(((struct rbd_image *)arg)->watch);
}

static void unwatch(struct rbd_image *image)
{
    struct header_watch *watch = image->watch;

    if (watch->handle) {
        rados_unwatch2(image->pool, watch->handle);
        rados_watch_flush(image->client->rados);
    }
    watch->handle = 0;
    watch->broken = false;
}

int header_watch_ensure(struct rbd_image *image)
{
    struct header_watch *watch = image->watch;

    pthread_mutex_lock(&watch->lock);
    int rc = watch->handle ? rados_watch_check(image->pool, watch->handle) : -ENOTCONN;
    if (rc < 0 && watch->handle && !watch->broken)
        note_break(watch); /* librados knows, and has yet to tell us */
    if (rc < 0 || watch->broken) {
        unwatch(image);
        rc = rados_watch3(image->pool, image->header_object, &watch->handle, on_notice, on_error,
                          HEADER_WATCH_TIMEOUT_SEC, image);
        if (rc < 0)
            watch->handle = 0;
    }
    pthread_mutex_unlock(&watch->lock);
    return exit_if_fenced(rc);
}

uint64_t header_watch_breaks(const struct rbd_image *image)
{
    return image->watch->breaks;
}

int header_watch_create(struct rbd_image *image)
{
    if (!(image->watch = calloc(1, sizeof(*image->watch))))
        return -ENOMEM;
    pthread_mutex_init(&image->watch->lock, NULL);
    return 0;
}

void header_watch_set_listener(struct rbd_image *image, struct header_listener *listener)
{
    image->watch->listener = listener;
}

void header_watch_end(struct rbd_image *image)
{
    pthread_mutex_lock(&image->watch->lock);
    unwatch(image);
    pthread_mutex_unlock(&image->watch->lock);
}

void header_watch_destroy(struct rbd_image *image)
{
    if (!image->watch)
        return;
    header_watch_end(image);
    free(image->watch);
}
