/* Checks a Copy's source range descriptors, by the NVM Command Set 1.1, and makes a plan of them. */
#pragma once

#include <stddef.h>

#include "bdev/copy_plan.h"

#define COPY_DESCRIPTOR_BYTES 32
#define COPY_MOST_RANGES 256
#define COPY_FORMAT_PLAIN 0
#define COPY_FORMAT_WITH_NSID 2

/* The status code type in the high byte, and the code in the low one. */
enum copy_status {
    COPY_SUCCESS = 0x000,
    COPY_INVALID_FIELD = 0x002,
    COPY_INVALID_NAMESPACE = 0x00b,
    COPY_SGL_LENGTH_INVALID = 0x00f,
    COPY_LBA_OUT_OF_RANGE = 0x080,
    COPY_RESERVATION_CONFLICT = 0x083,
    COPY_SIZE_LIMIT_EXCEEDED = 0x183,
    COPY_INCOMPATIBLE_NAMESPACE = 0x185,
    COPY_OVERLAPPING_RANGE = 0x187,
    COPY_ANA_TRANSITION = 0x303,
};

struct namespace_shape {
    uint64_t blocks;
    uint32_t block_size;
};

struct copy_command {
    uint32_t nsid, format, count; /* of ranges, from 1 */
    uint64_t lba;
    struct namespace_shape destination;
    const uint8_t *descriptors;
    size_t length;
    /* For any NSID but the destination's. */
    enum copy_status (*describe)(void *context, uint32_t nsid, struct namespace_shape *shape);
    void *context;
};

/* MCL and MSSRL. */
static inline uint32_t copy_longest_blocks(uint32_t block_size)
{
    return COPY_LONGEST_BYTES / block_size;
}

static inline uint16_t copy_longest_range_blocks(uint32_t block_size)
{
    return copy_longest_blocks(block_size) < UINT16_MAX ? copy_longest_blocks(block_size) : UINT16_MAX;
}

/* The plan's `ranges` has room for the command's count. Those that follow each other in one source are joined. */
enum copy_status copy_parse(const struct copy_command *command, struct copy_plan *plan);
