/* A controller as one of a host's paths to a subsystem, and the evidence that the host still uses it. */
#pragma once

#include "nvmf/subsystem.h"

#include <stdatomic.h>

struct host;

struct path {
    struct host *host;
    uint64_t host_account; /* the same for all of its host's paths, to any subsystem */
    uint64_t serial;       /* rises with each new controller, and is never 0 */

    _Atomic uint64_t alive_tsc;      /* the host had not given this path up by then */
    _Atomic uint64_t challenged_tsc; /* 0 unless a proof is awaited */
    atomic_bool takes_events;

    /* On the controller's thread. */
    bool challenge_sent;
    unsigned keep_alives;
    uint8_t copy_formats; /* that the host has enabled */
};

static inline struct path *path_of(const struct spdk_nvmf_ctrlr *ctrlr)
{
    return ctrlr->hook_ctx;
}

/* Any reactor. Asks the host for a sign of life, which advances alive_tsc. False once the wait has been too long. */
bool path_await_proof(struct spdk_nvmf_ctrlr *ctrlr, uint64_t waiting_since_tsc);
