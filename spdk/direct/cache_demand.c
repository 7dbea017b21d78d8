#include "direct/cache_demand.h"

#include <stdatomic.h>

#include "direct/cache.h"
#include "util/job.h"

static _Atomic int64_t g_demand_bytes, g_prepared_bytes;
static atomic_bool g_busy;
static struct job g_job;

static int prepare(struct job *job)
{
    cache_prepare(g_prepared_bytes = g_demand_bytes);
    return 0;
}

static void prepared(struct job *job)
{
    g_busy = false;
    cache_demand_change(0);
}

void cache_demand_change(int64_t bytes)
{
    if ((g_demand_bytes += bytes) <= g_prepared_bytes || !cache_exists() || atomic_exchange(&g_busy, true))
        return;
    g_job = (struct job){.run = prepare, .done = prepared};
    job_post(&g_job);
}
