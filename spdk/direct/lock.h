/*
 * The image's exclusive lock. Left to itself, librbd hands the lock to whoever asks and does not tell us. So before
 * the first direct write we take that decision over, for as long as the image stays open: we watch the header for
 * requests, give the lock up when our writes have drained, and take it again when librbd refuses a request for want
 * of it.
 */
#pragma once

#include "direct/image.h"

void lock_init(struct direct_image *direct, bool exclusive, bool read_only);

/* Any thread. Whether reads alone may make us take the lock, if nobody has it. */
bool lock_may_be_taken_unasked(const struct direct_image *direct);

/* These block. */
int lock_acquire(struct direct_image *direct);
void lock_yield(struct direct_image *direct);
struct write_grant *lock_make_grant(struct direct_image *direct); /* NULL unless the lock is ours, or free */

void free_grant(struct write_grant *grant);
