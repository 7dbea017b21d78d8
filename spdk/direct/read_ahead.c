#include "direct/read_ahead.h"

#include <stdatomic.h>
#include <stdlib.h>

#define REMEMBERED_MISSES 4093 /* a prime, since reads come in even strides */
#define MAX_BUFFERS 64

static _Atomic uint32_t g_missed[REMEMBERED_MISSES];
static __thread unsigned t_buffers;

void *read_ahead_begin(uint64_t snapshot, uint64_t offset)
{
    /* Two stretches with one name only cost a read that was not needed. */
    uint32_t name = snapshot * 0x9e3779b9 + offset / STRETCH_BYTES;
    _Atomic uint32_t *missed = &g_missed[name % REMEMBERED_MISSES];
    void *buffer;

    if (atomic_exchange(missed, name) != name || t_buffers == MAX_BUFFERS || !(buffer = malloc(STRETCH_BYTES)))
        return NULL;
    *missed = ~name; /* so that a stretch which the cache cannot keep is not fetched for ever */
    t_buffers++;
    return buffer;
}

void read_ahead_end(void *buffer)
{
    t_buffers--;
    free(buffer);
}
