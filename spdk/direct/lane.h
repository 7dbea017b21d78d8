/* An image's lanes on the reactors, each of which has one queue to the OSDs for all its images. */
#pragma once

#include "direct/image.h"
#include "osd/queue.h"

LIST_HEAD(inherited_reads, inherited_read);

/* It belongs to its reactor. */
struct direct_lane {
    struct direct_image *direct;
    struct spdk_thread *owner;
    struct direct_reactor *reactor;
    struct osd_sender *sender;
    uint32_t writes;                    /* in flight */
    struct spdk_io_channel_iter *drain; /* which is waiting for those */
    uint64_t next_librbd_read_ms, next_librbd_write_ms;
};

/* On the lane's reactor. NULL without the resources for one. */
struct osd_sender *lane_sender(struct direct_lane *lane, struct ceph_session *session);
void lane_end_write(struct direct_lane *lane);

/* The reactor's list for the reads from ancestors, of any image, that begin in this stretch. Others share it. */
struct inherited_reads *lane_fetches_near(struct direct_lane *lane, uint64_t stretch);

/* App thread. */
void lanes_register(struct direct_image *direct);
void lanes_unregister(struct direct_image *direct, void (*done)(void *direct));

/* App thread. Calls back once no lane has a direct write in flight. Take the grant back first. */
void lanes_drain(struct direct_image *direct, spdk_channel_for_each_cpl done);

/* App thread. Frees memory that is no longer published, once no reactor can be reading it. */
void lanes_free_later(struct direct_image *direct, const void *memory);
