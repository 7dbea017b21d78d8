/*
 * The cache of parents: bytes of snapshots, which never change, so nothing in it is ever stale. All reactors share it,
 * and none waits for another: a page that is busy counts as missing.
 */
#pragma once

#include <stdbool.h>

#include "util/span.h"

#define CACHE_PAGE_BYTES 4096

struct cache_counts {
    uint64_t capacity_bytes, used_bytes, hit_bytes, missed_bytes;
};

/* Once, before all else; without it there is no cache. It takes no memory yet. False if there is none to be had.
 */
bool cache_create(uint64_t bytes);
bool cache_exists(void);
uint64_t cache_capacity(void);

/* Blocks. Takes the memory for the first so many bytes, or a GiB, so that reactors are spared those page faults. */
void cache_prepare(uint64_t bytes);

/* `snapshot` is any number but 0 that names it. Returns how many bytes, from the start of `data`, it has filled in. */
size_t cache_read(uint64_t snapshot, uint64_t offset, struct span data);

/* Only the target may be able to write to `data`: not a guest, whose bytes would then reach other guests. */
void cache_add(uint64_t snapshot, uint64_t offset, struct span data);

void cache_count_miss(uint64_t bytes);
struct cache_counts cache_count(void);
