/*
 * Keeps hosts' connections from taking the descriptors that Ceph and management need. The kernel always hands out the
 * lowest free one, so its number tells how many are in use at least.
 */
#pragma once

#include <stdbool.h>

/* Whether new controllers should make do with one I/O queue. */
bool descriptors_are_short(void);

/* Whether only the reserve is left. A controller's keep-alive timer would take from it. */
bool descriptors_are_spent(void);
