/*
 * An OSD takes hardly longer over a stretch of a parent than over one page of it. So a stretch that is missed twice in
 * a short time is fetched whole, for the cache. Reads that are scattered over a large parent seldom do that.
 */
#pragma once

#include <stdint.h>

#define STRETCH_BYTES (128 * 1024)

/* On a reactor, for each miss. Returns a buffer of STRETCH_BYTES if the stretch that has this offset is worth it. */
void *read_ahead_begin(uint64_t snapshot, uint64_t offset);

/* On the same reactor. */
void read_ahead_end(void *buffer);
