/* SPDK's initiator can only poll. A reactor sleeps between polls where that costs its I/O next to nothing. */
#pragma once

#include "spdk/stdinc.h"

/* Kept by the disks. */
struct reactor_load {
    bool saw_io;
    uint32_t in_flight;
    uint64_t latency_ticks; /* a moving average */
};

extern _Thread_local struct reactor_load t_load;

int idle_start(uint64_t poll_us);
