/* A Copy's descriptors. What is accepted must be exactly what was asked for, and lie within the namespaces. */
#include "nvmf/copy_descriptors.h"

#include "spdk/endian.h"
#include "spdk/util.h"

#define HEADER_BYTES 12

/* By NSID. The second is inactive. */
static const struct namespace_shape SHAPES[] = {
    {0}, {1 << 20, 512}, {0}, {UINT64_C(1) << 51, 512}, {1 << 16, 4096}, {UINT64_C(1) << 48, 4096},
};

static void require(bool condition)
{
    if (!condition)
        abort();
}

static enum copy_status describe(void *unused, uint32_t nsid, struct namespace_shape *shape)
{
    if (nsid == 0 || nsid >= SPDK_COUNTOF(SHAPES))
        return COPY_INVALID_NAMESPACE;
    *shape = SHAPES[nsid];
    return shape->blocks ? COPY_SUCCESS : COPY_INVALID_FIELD;
}

static void check_plan(const struct copy_command *command, const struct copy_plan *plan)
{
    unsigned __int128 size = command->destination.block_size, at = command->lba * size, within = 0;
    const struct copy_range *range = plan->ranges;

    require(plan->written.start == at && plan->count <= command->count);
    for (uint32_t i = 0; i < command->count; i++) {
        const uint8_t *descriptor = command->descriptors + i * COPY_DESCRIPTOR_BYTES;
        uint32_t nsid = command->format ? from_le32(descriptor) : command->nsid;
        unsigned __int128 start = from_le64(descriptor + 8) * size;
        unsigned __int128 end = start + (from_le16(descriptor + 16) + 1) * size;

        require(nsid < SPDK_COUNTOF(SHAPES) && SHAPES[nsid].block_size == size && end <= SHAPES[nsid].blocks * size);
        require(range < plan->ranges + plan->count && range->source == nsid && range->offset + within == start);
        if (nsid == command->nsid) {
            require(end <= plan->written.start || start >= plan->written.end);
            require(plan->read.start <= start && end <= plan->read.end);
        }
        at += end - start;
        within += end - start;
        if (within == range->length) {
            range++;
            within = 0;
        }
    }
    require(range == plan->ranges + plan->count && plan->written.end == at);
    require(at <= command->destination.blocks * size && at - plan->written.start <= COPY_LONGEST_BYTES);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    static const uint32_t DESTINATIONS[] = {1, 3, 4, 5};

    if (length < HEADER_BYTES)
        return 0;
    uint32_t nsid = DESTINATIONS[bytes[0] % SPDK_COUNTOF(DESTINATIONS)], count = bytes[2] + 1;
    size_t given = length - HEADER_BYTES;
    struct copy_command command = {
        .nsid = nsid,
        .format = bytes[1] % 16,
        .count = count,
        .lba = from_le64(bytes + 4),
        .destination = SHAPES[nsid],
        .descriptors = bytes + HEADER_BYTES,
        .length = bytes[3] ? given : spdk_min(given, count * COPY_DESCRIPTOR_BYTES),
        .describe = describe,
    };
    struct copy_plan plan = {.ranges = malloc(count * sizeof(struct copy_range))};
    if (copy_parse(&command, &plan) == COPY_SUCCESS)
        check_plan(&command, &plan);
    free(plan.ranges);
    return 0;
}
