#include "nic/idle.h"

#include "spdk/env.h"
#include "spdk/thread.h"
#include "spdk/util.h"
#include "spdk_internal/event.h"

/* With no I/O, a sleep delays the next request by no more than this share of the silence before it. */
#define SILENCE_PER_SLEEP 8
#define LONGEST_SLEEP_US 1000

/*
 * With a deep queue that waits for others, a poll after each request would spend a system call and a packet on each.
 * A pause of this share of their latency lets them gather.
 */
#define DEEP_QUEUE 16
#define LATENCY_PER_PAUSE 16
#define SHORTEST_PAUSE_US 25
#define LONGEST_PAUSE_US 250
/* Work passes from poller to poller, so one idle round does not mean that there is none. */
#define IDLE_ROUNDS 3

_Thread_local struct reactor_load t_load;
static _Thread_local uint64_t t_last_io_ticks, t_busy_ticks, t_idle_rounds;
static uint64_t g_poll_us;
static double g_us_per_tick;

static int sleep_if_idle(void *arg)
{
    const struct spdk_reactor *reactor = arg;

    if (t_load.saw_io)
        t_last_io_ticks = reactor->tsc_last;
    t_idle_rounds = t_load.saw_io || reactor->busy_tsc != t_busy_ticks ? 0 : t_idle_rounds + 1;
    t_load.saw_io = false;
    t_busy_ticks = reactor->busy_tsc;

    double silence_us = (reactor->tsc_last - t_last_io_ticks) * g_us_per_tick;
    double pause_us = t_load.latency_ticks * g_us_per_tick / LATENCY_PER_PAUSE;
    if (t_load.in_flight >= DEEP_QUEUE && pause_us >= SHORTEST_PAUSE_US && silence_us < SPDK_SEC_TO_USEC) {
        if (t_idle_rounds >= IDLE_ROUNDS) {
            usleep(spdk_min(pause_us, LONGEST_PAUSE_US));
            t_idle_rounds = 0;
        }
    } else if (silence_us > g_poll_us) {
        usleep(spdk_min(silence_us / SILENCE_PER_SLEEP, LONGEST_SLEEP_US));
    } else if (t_load.in_flight && t_idle_rounds >= IDLE_ROUNDS) {
        sched_yield(); /* what we wait for may be librbd's threads, on this core */
    }
    return SPDK_POLLER_IDLE;
}

static void start_on_reactor(void *unused)
{
    SPDK_POLLER_REGISTER(sleep_if_idle, spdk_reactor_get(spdk_env_get_current_core()), 0);
}

int idle_start(uint64_t poll_us)
{
    uint32_t core;

    g_poll_us = poll_us;
    g_us_per_tick = (double)SPDK_SEC_TO_USEC / spdk_get_ticks_hz();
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
