#include "direct/read_ahead.h"

#include <stdatomic.h>
#include <stdlib.h>

#define REMEMBERED_MISSES 4093 /* a prime, since reads come in even strides */
#define MAX_BUFFERS 64

static _Atomic uint32_t g_missed[REMEMBERED_MISSES];
static __thread unsigned t_buffers;

bool read_ahead_is_due(uint64_t snapshot, uint64_t offset)
{
    /* Two stretches with one name only cost a read that was not needed. */
    uint32_t name = snapshot * 0x9e3779b9 + offset / STRETCH_BYTES;
    _Atomic uint32_t *missed = &g_missed[name % REMEMBERED_MISSES];

    if (atomic_exchange(missed, name) != name)
        return false;
    *missed = ~name; /* so that a stretch which the cache cannot keep is not fetched for ever */
    return true;
}

void *read_ahead_begin(void)
{
    void *buffer = t_buffers < MAX_BUFFERS ? malloc(STRETCH_BYTES) : NULL;

    t_buffers += buffer != NULL;
    return buffer;
}

void read_ahead_end(void *buffer)
{
    t_buffers--;
    free(buffer);
}
