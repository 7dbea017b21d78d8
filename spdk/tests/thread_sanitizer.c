/*
 * Linked into a target that is built with ThreadSanitizer. SPDK and DPDK are not built with it, so it cannot see that
 * their rings and pools hand memory from one thread to another. The linker sends those calls here.
 */
#include "spdk/env.h"

#include <sanitizer/tsan_interface.h>

#define WRAP(type, name, ...)                                                                                          \
    type __real_##name(__VA_ARGS__);                                                                                   \
    type __wrap_##name(__VA_ARGS__);                                                                                   \
    type __wrap_##name(__VA_ARGS__)

WRAP(size_t, spdk_ring_enqueue, struct spdk_ring *ring, void **objects, size_t count, size_t *room)
{
    for (size_t i = 0; i < count; i++)
        __tsan_release(objects[i]);
    return __real_spdk_ring_enqueue(ring, objects, count, room);
}

WRAP(size_t, spdk_ring_dequeue, struct spdk_ring *ring, void **objects, size_t count)
{
    size_t taken = __real_spdk_ring_dequeue(ring, objects, count);

    for (size_t i = 0; i < taken; i++)
        __tsan_acquire(objects[i]);
    return taken;
}

WRAP(void, spdk_mempool_put, struct spdk_mempool *pool, void *object)
{
    __tsan_release(object);
    __real_spdk_mempool_put(pool, object);
}

WRAP(void *, spdk_mempool_get, struct spdk_mempool *pool)
{
    void *object = __real_spdk_mempool_get(pool);

    if (object)
        __tsan_acquire(object);
    return object;
}

/* One queue's buffers may be the next one's. */
static char g_heap;

WRAP(void, spdk_free, void *memory)
{
    __tsan_release(&g_heap);
    __real_spdk_free(memory);
}

WRAP(void *, spdk_zmalloc, size_t size, size_t alignment, uint64_t *unused, int numa_node, uint32_t flags)
{
    void *memory = __real_spdk_zmalloc(size, alignment, unused, numa_node, flags);

    __tsan_acquire(&g_heap);
    return memory;
}

const char *__tsan_default_options(void);
const char *__tsan_default_suppressions(void);

/* Ceph's libraries and the C library order their own work with atomics, which are invisible too. */
const char *__tsan_default_options(void)
{
    return "ignore_noninstrumented_modules=1:report_thread_leaks=0:halt_on_error=0";
}

const char *__tsan_default_suppressions(void)
{
    return "deadlock:libceph-common.so\ndeadlock:librados.so\ndeadlock:librbd.so\n";
}
