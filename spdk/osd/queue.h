/*
 * One thread's requests to the OSDs: routes them, keeps the connections, and sees a write through to its answer.
 * Nothing here blocks, and the threads share only the published map and some counts.
 */
#pragma once

#include "osd/request.h"

struct osd_queue;

/* A queue's traffic on behalf of one librbd client, whose address it uses. */
struct osd_sender;

/* `wake` asks for a call of osd_queue_flush() once the caller has finished its batch of submissions. */
struct osd_queue *osd_queue_create(void (*wake)(struct osd_queue *queue));
void osd_queue_destroy(struct osd_queue *queue);

/* Its events call `wake`. Nest it in the thread's own group, or poll it. Only a flush calls requests back. */
struct spdk_fd_group *osd_queue_events(const struct osd_queue *queue);
void osd_queue_flush(struct osd_queue *queue);

/* Counted references. The last one may go only when the sender has no requests. */
struct osd_sender *osd_sender_get(struct osd_queue *queue, struct ceph_session *session,
                                  const struct ceph_address *address);
void osd_sender_put(struct osd_sender *sender);

/* Returns why the request cannot go now, if so. Then it is the caller's again, and nothing was sent. */
enum reason osd_submit(struct osd_sender *sender, struct osd_request *request);

/* Where the call would go by the map that the session's sender last used, or -1. */
int32_t osd_find_primary(const struct osd_queue *queue, const struct ceph_session *session,
                         const struct osd_call *call);

/* Ends, with REASON_WITHDRAWN, the requests for these objects that no socket has had any part of. */
void osd_recall(struct osd_sender *sender, const struct object_set *objects);

/* Any thread. Whether an OSD's latest answer to any queue was that it will not talk to us. */
bool osd_queues_are_refused(void);

/* Any thread. Why connections ended or were not made, over all queues. */
const struct reason_counts *osd_events(void);
void osd_count_event(uint32_t osd, enum reason reason);
