/*
 * Decides how many queues a controller gets. Memory is set aside for all of them as if they were full, so a command
 * never waits for it, and an I/O queue that was offered is never refused.
 */
#pragma once

#include "nvmf/subsystem.h"

/* App thread. Gives a new controller its queues, or returns false if there is no room for it. */
bool queues_reserve(struct spdk_nvmf_ctrlr *ctrlr);

/* The controller's thread, while it has no I/O queue. It gets at most `wanted`, and at least one. */
void queues_negotiate(struct spdk_nvmf_ctrlr *ctrlr, unsigned wanted);

/* Any reactor, once the controller's last queue has gone. */
void queues_release(struct spdk_nvmf_ctrlr *ctrlr);
