/*
 * A host that gives a connection up repeats its writes on another, and goes on to newer ones. The first copy must not
 * land after those. We cannot tell an abandoned connection from a second path, so none is ever closed. Instead, while
 * a host has several controllers in a subsystem:
 *
 *  - a write waits for the overlapping writes that reached us earlier through another controller;
 *  - a write that may have been held up on its way, while another controller wrote near it, waits until the host shows
 *    that it still uses this controller (path.h).
 *
 * A host with one controller pays for neither.
 */
#pragma once

#include "nvmf/subsystem.h"

enum turn {
    TURN_NOW,
    TURN_LATER, /* ask again */
    TURN_NEVER, /* refuse it with a status that a live host retries */
};

enum turn ordering_check(struct spdk_nvmf_request *req, const struct spdk_nvmf_ns *ns);
