/*
 * The blocklist stops a fenced gateway at the OSDs, but librbd answers some requests from its object map alone.
 * Such answers go out only under a lease, which whoever takes over waits out.
 */
#pragma once

#include "spdk/stdinc.h"

/* Any thread. True when no lease was ever started. */
bool lease_is_valid(void);

void lease_stop(void);
