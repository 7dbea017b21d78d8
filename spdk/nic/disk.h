/*
 * A block device that outlives the one beneath it. While that base is absent or has no path, I/O waits; when a device
 * of the same name or UUID returns, I/O goes on.
 */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/bdev_module.h"

#include <stdatomic.h>

#include "nic/link.h"

struct disk {
    struct spdk_bdev bdev;

    /* Fixed. */
    char *base_name;
    uint64_t offset_blocks;
    bool read_only, base_uses_rdma, needs_whole_blocks, needs_stable_writes;

    /* Read by reactors. */
    _Atomic(struct spdk_bdev_desc *) base; /* NULL while it is absent */
    struct link *link;                     /* NULL for a local base. It changes only while no I/O can use a base */
    atomic_bool closing;
    atomic_uint waiting_ios;
    atomic_uint busy_channels; /* those with I/O in flight */

    struct spdk_io_channel *link_channel; /* to the base, on the link's thread */

    struct spdk_bdev_desc *departing; /* a removed base that channels may still be using */
    struct spdk_poller *search;
    bool destructed;
};

struct disk_io {
    STAILQ_ENTRY(disk_io) link;
    struct iovec copy;

    /* One try. */
    struct letter letter;
    struct spdk_bdev_desc *base;
    enum spdk_bdev_io_status status;
    bool try_again;
};

struct disk_channel {
    struct disk *disk;
    struct spdk_io_channel *base; /* to a local base */
    struct mailbox *answers;      /* from the link's thread */
    uint32_t in_flight;
    STAILQ_HEAD(, disk_io) waiting;    /* for a base or a path */
    STAILQ_HEAD(, disk_io) over_share; /* of its link's queue */
    struct spdk_poller *retry;
    struct spdk_io_channel_iter *release;
};

/* disk.c, on the app thread. */
int disk_create(const char *name, const char *base_name, uint64_t offset_bytes, bool rdma, bool read_only);
/* Fails the I/O that waits. */
int disk_delete(const char *name, spdk_bdev_unregister_cb done, void *arg);

/* Any thread. */
bool disk_is_read_only(const struct spdk_bdev *bdev);

/* io.c, on any reactor. */
void disk_submit(struct spdk_io_channel *channel, struct spdk_bdev_io *io);
/* Gives up the channel to the base once no I/O uses it, then continues the iteration. */
void disk_release_base(struct spdk_io_channel_iter *iteration);
