/* The age of a command in flight. Only TCP notes a command's arrival. Others count from intake, in `timeout_tsc`. */
#pragma once

#include "nvmf/subsystem.h"

#include "spdk/likely.h"

/* SPDK uses that field for Connect and Abort alone. */
static inline void in_flight_note_intake(struct spdk_nvmf_request *req)
{
    if (spdk_unlikely(req->received_tsc == 0))
        req->timeout_tsc = spdk_thread_get_last_tsc(NULL);
}

static inline uint64_t in_flight_since_tsc(const struct spdk_nvmf_request *req)
{
    return req->received_tsc ?: req->timeout_tsc;
}
