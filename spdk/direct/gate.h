/* Shared by the files that decide whether an image's I/O may go direct. */
#pragma once

#include "bdev/io.h"

/* Takeovers and images that are hardly written never pay for a grant. */
#define WRITES_BEFORE_GRANT 8

/* gate.c, from any thread. */
void gate_poke(struct rbd_image *image);
void gate_disturb(struct rbd_image *image); /* no further write goes direct under the present grant */
void gate_acknowledge_when_drained(struct rbd_image *image, uint64_t notify_id, uint64_t watch); /* and disturb */
void gate_complete_when_drained(struct rbd_io *io); /* at once, unless direct writes are in flight under a void grant */

/* The grant, if it is valid. It stays in memory until the calling reactor next polls. */
static inline struct write_grant *gate_grant(const struct direct_gate *gate)
{
    struct write_grant *grant = gate->grant;

    return grant && grant->stamp == gate->disturbances ? grant : NULL;
}

static inline uint64_t first_object(const struct rbd_io *io)
{
    return io->offset >> io->lane->image->direct.order;
}

static inline uint64_t last_object(const struct rbd_io *io)
{
    return (io->offset + io->length - 1) >> io->lane->image->direct.order;
}

/* drain.c, on SPDK's threads. A drain calls back on the one that began it. */
void begin_direct_write(struct rbd_io *io);
void end_direct_write(struct rbd_io *io);
void drain_direct_writes(struct rbd_image *image, struct write_drain *drain);

/* inspect.c and lock.c: these block. */
void inspect_image(struct rbd_image *image, struct inspection *found);
int read_geometry(struct rbd_image *image);
int take_lock(struct rbd_image *image);
void yield_lock(struct rbd_image *image);
void stop_watching_header(struct rbd_image *image);
struct write_grant *make_grant(struct rbd_image *image);

void acknowledge_notice(struct rbd_image *image, uint64_t notify_id, uint64_t watch);
void free_grant(struct write_grant *grant);

/* snapshot_check.c. Call it before the first grant; false if there is no thread to be had. */
bool start_snapshot_checks(void);

/* With no memory the set is empty and stays so. Objects beyond its end are never in it. */
static inline struct object_bits object_bits_create(uint64_t size_bytes, uint8_t order)
{
    uint64_t count = (size_bytes >> order) + 1;
    _Atomic uint64_t *words = calloc(count / 64 + 1, sizeof(*words));

    return (struct object_bits){words ? count : 0, words};
}

static inline bool object_bits_test(const struct object_bits *bits, uint64_t object)
{
    return object < bits->count && bits->words[object / 64] >> object % 64 & 1;
}

/* Writes only on a change, so that reactors go on sharing the cache line. */
static inline void object_bits_assign(struct object_bits *bits, uint64_t first, uint64_t last, bool value)
{
    for (uint64_t object = first; object <= last && object < bits->count; object++) {
        if (object_bits_test(bits, object) == value)
            continue;
        if (value)
            bits->words[object / 64] |= UINT64_C(1) << object % 64;
        else
            bits->words[object / 64] &= ~(UINT64_C(1) << object % 64);
    }
}

static inline void object_bits_clear(struct object_bits *bits)
{
    for (uint64_t word = 0; word * 64 < bits->count; word++) {
        if (bits->words[word])
            bits->words[word] = 0;
    }
}
