/* An RBD image that is open in librbd. */
#pragma once

#include "spdk/stdinc.h"

#include <rbd/librbd.h>
#include <stdatomic.h>

#include "rbd/client.h"
#include "rbd/request.h"
#include "util/job.h"

#define POOL_BY_NAME UINT64_MAX
#define MAX_ENCRYPTION_LAYERS 16

struct rbd_encryption {
    size_t count;
    struct rbd_encryption_layer {
        rbd_encryption_format_t format;
        char *passphrase;
    } layers[MAX_ENCRYPTION_LAYERS];
};

struct rbd_image_spec {
    char *cluster_name, *pool_name, *namespace_name, *rbd_name;
    uint64_t pool_id; /* with image_id, these choose the image, and its names serve only in messages */
    char *image_id;
    struct rbd_encryption encryption; /* the passphrases are wiped when the image has been opened */
};

struct rbd_image {
    /* Set before it is opened. */
    struct rbd_image_spec spec;
    struct rbd_client *client;
    void (*header_changed)(struct rbd_image *image); /* on a thread of librbd's */
    void (*unused)(struct rbd_image *image);         /* on the app thread, when its last user has gone */

    /* Fixed once open. */
    rados_ioctx_t pool; /* with full-try: our own writes take no space, and must not wait for any */
    rbd_image_t handle;
    char id[64]; /* empty in the old format */
    char header_object[80];
    uint64_t stripe_unit, update_watch;
    bool cache_forced;                    /* by the pool's or the image's metadata, which beat the client's options */
    bool is_clone;                        /* or was, when it was opened */
    bool migrates_snapshots;              /* likewise: see bdev/copy_up.h */
    const struct ceph_fullness *fullness; /* of its data pool; NULL if that cannot be known */
    struct header_watch *watch;
    struct presence *presence;

    /* Any thread. */
    _Atomic(rbd_image_t)
        io_handle;        /* for I/O and the lock: `handle`, unless rbd_image_follow_features() made another */
    atomic_bool full_try; /* that one never waits for room: a change that needs some fails with ENOSPC or EDQUOT */
    _Atomic uint64_t size_bytes;
    pthread_mutex_t size_lock; /* for the jobs that read it, so that the latest size is stored last */
    atomic_bool gone, locked_for_good;
    atomic_bool is_secondary; /* a mirror that is not the primary, as far as librbd has heard */
    atomic_uint users;
    struct letter last_put;

    /* line.c's. Any thread. */
    struct {
        atomic_uint mends;
        atomic_bool lacks_keys;
    } line;

    /* App thread. */
    char error[256]; /* why it is gone */
};

/* An image stays open while it has users. A user may add another from any thread. */
static inline void rbd_image_get(struct rbd_image *image)
{
    assert(image->users > 0);
    image->users++;
}

static inline void rbd_image_put(struct rbd_image *image)
{
    assert(spdk_thread_is_app_thread(NULL) && image->users > 0);
    if (--image->users == 0)
        image->unused(image);
}

void rbd_image_put_from_reactor(struct rbd_image *image);
