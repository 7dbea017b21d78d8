/*
 * A watch of our own on an image's header, beside librbd's. It is made when first needed: the direct path hears of lock
 * requests through it, and it keeps the image from being removed (presence.h).
 */
#pragma once

#include "rbd/image.h"

#define HEADER_WATCH_TIMEOUT_SEC 30

/* librbd's NotifyOp, in src/librbd/WatchNotifyTypes.h. */
enum notice_type {
    NOTICE_ACQUIRED_LOCK = 0,
    NOTICE_RELEASED_LOCK = 1,
    NOTICE_REQUEST_LOCK = 2,
    NOTICE_HEADER_UPDATE = 3,
    NOTICE_RESIZE = 7,
    NOTICE_REBUILD_OBJECT_MAP = 10,
};

struct notice {
    enum notice_type type;
    bool from_our_client;
    uint64_t id, watch_handle;
};

/* Called on a thread of librados's. */
struct header_listener {
    /* Its sender waits until the listener has called header_watch_acknowledge(). */
    void (*notice)(struct header_listener *listener, const struct notice *notice);
    void (*broken)(struct header_listener *listener); /* notices may have been missed */
};

/* In the jobs that open and close the image. A listener is set before the first watch, and lasts until the end. */
int header_watch_create(struct rbd_image *image);
void header_watch_set_listener(struct rbd_image *image, struct header_listener *listener);
void header_watch_end(struct rbd_image *image); /* no call to the listener follows */
void header_watch_destroy(struct rbd_image *image);

/* Blocks. Makes the watch, or replaces a broken one. Returns how long ago the OSD was known to have it, in ms. */
int header_watch_ensure(struct rbd_image *image);

/* Any thread. It rises when a watch breaks. */
uint64_t header_watch_breaks(const struct rbd_image *image);

/* Any thread. It does not wait for the OSD. */
void header_watch_acknowledge(struct rbd_image *image, const struct notice *notice);

/* Not on a reactor. Lets librbd run again the operations of other clients that it cancelled as it gave the lock up. */
void header_allow_restarts(struct rbd_image *image);

/* Blocks. rados_notify2() with a notice that means nothing to the watchers. */
int header_call_watchers(rados_ioctx_t pool, const char *header, uint32_t timeout_ms, char **reply, size_t *length);

/* Blocks. Whether all of them answer that within a second. */
bool header_watchers_answer(struct rbd_image *image);
