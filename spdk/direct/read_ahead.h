/*
 * An OSD takes hardly longer over a stretch of a parent than over one page of it. So a stretch that is missed twice in
 * a short time is fetched whole, for the cache. Reads that are scattered over a large parent seldom do that.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define STRETCH_BYTES (128 * 1024)

/* For each miss. Whether it is the second in the stretch that has this offset. */
bool read_ahead_is_due(uint64_t snapshot, uint64_t offset);

/* On a reactor. A buffer of STRETCH_BYTES, or NULL if it has too many. */
void *read_ahead_begin(void);

/* On the same reactor. */
void read_ahead_end(void *buffer);
