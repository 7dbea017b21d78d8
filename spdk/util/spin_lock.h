/* For a few instructions' work. Reactors may share a CPU, so a waiter soon lets the holder run. Starts zeroed. */
#pragma once

#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>

#define SPINS_BEFORE_YIELD 1000

typedef atomic_bool spin_lock_t;

static inline void spin_lock(spin_lock_t *lock)
{
    while (atomic_exchange_explicit(lock, true, memory_order_acquire)) {
        for (unsigned spins = 0; atomic_load_explicit(lock, memory_order_relaxed); spins++) {
            if (spins >= SPINS_BEFORE_YIELD)
                sched_yield();
        }
    }
}

static inline void spin_unlock(spin_lock_t *lock)
{
    atomic_store_explicit(lock, false, memory_order_release);
}
