/*
 * The image's exclusive lock. Left to itself, librbd hands the lock to whoever asks and does not tell us. So before
 * the first direct write we take that decision over, for as long as the image stays open: we watch the header for
 * requests, give the lock up when our writes have drained, and take it again when librbd refuses a request for want
 * of it.
 */
#pragma once

#include "direct/image.h"

void lock_init(struct direct_image *direct, bool exclusive);

/* These block. */
int lock_acquire(struct direct_image *direct);
void lock_yield(struct direct_image *direct);
struct write_grant *lock_make_grant(struct direct_image *direct); /* NULL unless we hold the lock */

void free_grant(struct write_grant *grant);
