#include "nvmf/heap.h"

#include "spdk/thread.h"
#include "spdk/util.h"

#include <mimalloc.h>

#define PERIOD_SEC 2

/* A build with a sanitizer has that one's allocator. */
#pragma weak mi_collect

static void collect(void *unused)
{
    mi_collect(false);
}

static void collected(void *unused)
{
}

static int collect_on_each_thread(void *unused)
{
    spdk_for_each_thread(collect, NULL, collected);
    return SPDK_POLLER_IDLE;
}

void heap_start_trimming(void)
{
    if (mi_collect)
        SPDK_POLLER_REGISTER(collect_on_each_thread, NULL, PERIOD_SEC * SPDK_SEC_TO_USEC);
}
