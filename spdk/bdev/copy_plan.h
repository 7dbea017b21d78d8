/* What a Copy asks for, once it has been checked. Offsets and lengths are in bytes. */
#pragma once

#include "bdev/order.h"

/* So that a few of them at once end within a host's time-out. */
#define COPY_LONGEST_BYTES (128 << 20)

struct copy_range {
    uint32_t source; /* an NSID */
    uint64_t offset, length;
};

struct copy_plan {
    struct range written;
    struct range read; /* covers what is read of the destination itself */
    struct copy_range *ranges;
    uint32_t count;
};
