/* SPDK's initiator can only poll. A reactor that has seen no I/O for a while sleeps between polls. */
#pragma once

#include "spdk/stdinc.h"

/* Set it whenever I/O starts or ends on this reactor. */
extern _Thread_local bool t_saw_io;

int idle_start(uint64_t poll_us);
