/*
 * A host that gives a connection up repeats its writes on another, and goes on to newer ones. The first copy must not
 * land after those. Admission sees to that once it has the first copy. This is for one that is still in the network.
 *
 * We cannot tell an abandoned connection from a second path, so none is ever closed. Instead, while a host has several
 * controllers in a subsystem, a write that may have been held up on its way, while another controller wrote near it,
 * waits until the host shows that it still uses this controller (path.h). A host with one controller pays nothing.
 */
#pragma once

#include "nvmf/subsystem.h"

enum staleness {
    STALE_NO,
    STALE_PERHAPS, /* ask again */
    STALE_YES,     /* refuse it with a status that a live host retries */
};

/* A command that has waited for a share was a sign of life when it arrived, and is none when it is checked. */
void stale_note_arrival(struct spdk_nvmf_qpair *qpair);
enum staleness stale_check(struct spdk_nvmf_request *req, const struct spdk_nvmf_ns *ns, bool has_waited);
