#pragma once

#include <stdint.h>
#include <time.h>

#define NS_PER_US UINT64_C(1000)
#define NS_PER_MS UINT64_C(1000000)
#define NS_PER_SEC UINT64_C(1000000000)

static inline uint64_t clock_ns(clockid_t clock)
{
    struct timespec now;

    clock_gettime(clock, &now);
    return now.tv_sec * NS_PER_SEC + now.tv_nsec;
}

/* It keeps counting while the machine is suspended, as the clocks of other machines do. */
static inline uint64_t now_ns(void)
{
    return clock_ns(CLOCK_BOOTTIME);
}

/* Cheaper, and a few milliseconds behind. */
static inline uint64_t coarse_now_ms(void)
{
    return clock_ns(CLOCK_MONOTONIC_COARSE) / NS_PER_MS;
}
