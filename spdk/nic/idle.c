#include "nic/idle.h"

#include "spdk/env.h"
#include "spdk/thread.h"
#include "spdk/util.h"

/* A sleep delays the next I/O by no more than this share of the silence before it, and this long. */
#define SILENCE_PER_SLEEP 8
#define LONGEST_SLEEP_US 1000

_Thread_local bool t_saw_io;
static _Thread_local uint64_t t_last_io_ticks;
static uint64_t g_poll_us;

static int sleep_if_idle(void *unused)
{
    uint64_t now = spdk_thread_get_last_tsc(NULL);

    if (t_saw_io) {
        t_saw_io = false;
        t_last_io_ticks = now;
    }
    double silence_us = (double)(now - t_last_io_ticks) * SPDK_SEC_TO_USEC / spdk_get_ticks_hz();
    if (silence_us > g_poll_us)
        usleep(spdk_min(silence_us / SILENCE_PER_SLEEP, LONGEST_SLEEP_US));
    return SPDK_POLLER_IDLE;
}

static void start_on_reactor(void *unused)
{
    SPDK_POLLER_REGISTER(sleep_if_idle, NULL, 0);
}

int idle_start(uint64_t poll_us)
{
    uint32_t core;

    g_poll_us = poll_us;
    SPDK_ENV_FOREACH_CORE(core)
    {
        struct spdk_cpuset only = {0};

        spdk_cpuset_set_cpu(&only, core, true);
        struct spdk_thread *thread = spdk_thread_create("idle", &only);
        if (!thread)
            return -ENOMEM;
        spdk_thread_send_msg(thread, start_on_reactor, NULL);
    }
    return 0;
}
