/* A set of an image's objects, one bit for each. Any thread may use it. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

struct object_bits {
    uint64_t count;
    _Atomic uint64_t *words;
};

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
