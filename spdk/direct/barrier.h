/*
 * Holds back what others may take as proof that our direct writes have ended, until those of a void grant have: the
 * acknowledgement of a header update, and that of a change which librbd made.
 */
#pragma once

#include "direct/image.h"

struct barrier *barrier_create(void);
void barrier_destroy(struct barrier *barrier);

/* In a job, before the first grant. False if there is no thread to be had. */
bool barrier_prepare(void);

/* App thread: before a grant is published, and when its writes have drained. */
void barrier_arm(struct direct_image *direct, const struct write_grant *grant);
void barrier_lift(struct direct_image *direct);

/* Any thread. Voids the grant, and acknowledges the notice once its writes have drained. */
void barrier_hold_notice(struct direct_image *direct, const struct notice *notice);

/* On the request's reactor. False if there is nothing to wait for; otherwise it sends the request home. */
bool barrier_hold_request(struct direct_image *direct, struct rbd_request *request);
