/* Limits that several bdevs come under together, besides their own. App thread. */
#pragma once

#include "bdev/rbd_bdev.h"

/* When no reactor uses the bdev any more. */
void shared_limits_leave(struct rbd_bdev *rbd);

/* A bdev stays in the first group that it joins, since reactors read its pointer. Returns 0 or -errno. */
int shared_limits_join(struct rbd_bdev *rbd, const char *group);

/* Does nothing if the group has no member. */
void shared_limits_set(const char *group, const uint64_t per_second[LIMIT_COUNT], uint64_t burst_ns);
