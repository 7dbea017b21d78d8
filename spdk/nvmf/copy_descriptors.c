#include "nvmf/copy_descriptors.h"

#include "spdk/endian.h"
#include "spdk/util.h"

/* Within a descriptor. The rest is for protection information, and Fast Copy Only, which every copy here meets. */
#define NSID_AT 0
#define LBA_AT 8
#define BLOCKS_AT 16

static bool fits(uint64_t lba, uint64_t blocks, struct namespace_shape shape)
{
    return lba <= shape.blocks && blocks <= shape.blocks - lba;
}

static enum copy_status parse_range(const struct copy_command *command, const uint8_t *descriptor,
                                    struct copy_range *range)
{
    uint32_t nsid = command->format == COPY_FORMAT_WITH_NSID ? from_le32(descriptor + NSID_AT) : command->nsid;
    uint64_t lba = from_le64(descriptor + LBA_AT), blocks = from_le16(descriptor + BLOCKS_AT) + 1;
    struct namespace_shape shape = command->destination;
    enum copy_status status = nsid == command->nsid ? COPY_SUCCESS : command->describe(command->context, nsid, &shape);

    if (status)
        return status;
    if (shape.block_size != command->destination.block_size)
        return COPY_INCOMPATIBLE_NAMESPACE;
    if (blocks > copy_longest_range_blocks(shape.block_size))
        return COPY_SIZE_LIMIT_EXCEEDED;
    if (!fits(lba, blocks, shape))
        return COPY_LBA_OUT_OF_RANGE;
    *range = (struct copy_range){nsid, lba * shape.block_size, blocks * shape.block_size};
    return COPY_SUCCESS;
}

static void append(struct copy_plan *plan, struct copy_range range)
{
    struct copy_range *last = plan->count ? &plan->ranges[plan->count - 1] : NULL;

    if (last && last->source == range.source && last->offset + last->length == range.offset)
        last->length += range.length;
    else
        plan->ranges[plan->count++] = range;
}

/* Only format 2 has to refuse an overlap. With format 0 its result would be undefined. */
static enum copy_status note_own_ranges(uint32_t nsid, struct copy_plan *plan)
{
    for (uint32_t i = 0; i < plan->count; i++) {
        struct range read = {plan->ranges[i].offset, plan->ranges[i].offset + plan->ranges[i].length};

        if (plan->ranges[i].source != nsid)
            continue;
        if (read.start < plan->written.end && plan->written.start < read.end)
            return COPY_OVERLAPPING_RANGE;
        if (plan->read.end)
            read = (struct range){spdk_min(read.start, plan->read.start), spdk_max(read.end, plan->read.end)};
        plan->read = read;
    }
    return COPY_SUCCESS;
}

enum copy_status copy_parse(const struct copy_command *command, struct copy_plan *plan)
{
    uint32_t block_size = command->destination.block_size;
    uint64_t bytes = 0;

    *plan = (struct copy_plan){.ranges = plan->ranges};
    if (command->format != COPY_FORMAT_PLAIN && command->format != COPY_FORMAT_WITH_NSID)
        return COPY_INVALID_FIELD;
    if (command->length != command->count * COPY_DESCRIPTOR_BYTES)
        return COPY_SGL_LENGTH_INVALID;
    for (uint32_t i = 0; i < command->count; i++) {
        struct copy_range range;
        enum copy_status status = parse_range(command, command->descriptors + i * COPY_DESCRIPTOR_BYTES, &range);

        if (status)
            return status;
        append(plan, range);
        bytes += range.length;
    }
    if (bytes > COPY_LONGEST_BYTES)
        return COPY_SIZE_LIMIT_EXCEEDED;
    if (!fits(command->lba, bytes / block_size, command->destination))
        return COPY_LBA_OUT_OF_RANGE;
    plan->written = (struct range){command->lba * block_size, command->lba * block_size + bytes};
    return note_own_ranges(command->nsid, plan);
}
