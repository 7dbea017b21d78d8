/* Slots are handed out in a circle, sparing those that were read since the last round. A hash table finds them. */
#include "direct/cache.h"

#include "spdk/stdinc.h"
#include "spdk/util.h"

#include <stdatomic.h>

#define SECTOR_BYTES 512
#define BUCKET_ENTRIES 8
#define SLOTS_PER_BUCKET 2 /* so few that a bucket hardly ever overflows */
#define MAX_SLOTS_TRIED 64
#define READING 1u
#define WRITING 0x80000000u
#define COUNTER_SETS 32
#define MAX_PREPARED_BYTES (UINT64_C(1) << 30) /* an image waits for them as it is opened */

struct page_key {
    uint64_t snapshot, page;
};

struct slot {
    struct page_key key; /* with `sectors` and the page's bytes, it belongs to the users */
    uint8_t sectors;     /* a bit for each that it has */
    atomic_bool was_read;
    atomic_uint users; /* a READING for each reader, or WRITING */
};

/* An entry is 0, or the upper half of a key's hash and a slot's number. It is only a hint: the slot's key decides. */
struct bucket {
    _Alignas(64) _Atomic uint64_t entries[BUCKET_ENTRIES];
};

static struct {
    uint32_t slot_count, bucket_count;
    uint8_t (*pages)[CACHE_PAGE_BYTES];
    struct bucket *buckets;
    struct slot *slots;
    _Alignas(64) _Atomic uint64_t slots_passed;
    struct {
        _Alignas(64) _Atomic uint64_t hit_bytes, missed_bytes;
    } by_cpu[COUNTER_SETS];
} g_cache;

bool cache_create(uint64_t bytes)
{
    size_t bucket_bytes = sizeof(struct bucket) + SLOTS_PER_BUCKET * (CACHE_PAGE_BYTES + sizeof(struct slot));
    size_t buckets = spdk_min(bytes / bucket_bytes, UINT32_MAX / SLOTS_PER_BUCKET), slots = buckets * SLOTS_PER_BUCKET;

    if (buckets == 0)
        return true;
    void *memory =
        mmap(NULL, buckets * bucket_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        return false;
    /* A fault for each page would cost more than filling it. A core dump is no place for users' data. */
    madvise(memory, buckets * bucket_bytes, MADV_HUGEPAGE);
    madvise(memory, slots * CACHE_PAGE_BYTES, MADV_DONTDUMP);
    g_cache.pages = memory;
    g_cache.buckets = (struct bucket *)(g_cache.pages + slots);
    g_cache.slots = (struct slot *)(g_cache.buckets + buckets);
    g_cache.slot_count = slots;
    g_cache.bucket_count = buckets;
    return true;
}

bool cache_exists(void)
{
    return g_cache.slot_count > 0;
}

uint64_t cache_capacity(void)
{
    return (uint64_t)g_cache.slot_count * CACHE_PAGE_BYTES;
}

/* In steps, since the process can map no memory meanwhile. */
static void populate(void *memory, size_t bytes)
{
    const size_t step = 2 * 1024 * 1024;

    for (size_t done = 0; done < bytes; done += step)
        madvise((uint8_t *)memory + done, spdk_min(step, bytes - done), MADV_POPULATE_WRITE);
}

void cache_prepare(uint64_t bytes)
{
    uint64_t slots = spdk_min(spdk_min(bytes, MAX_PREPARED_BYTES) / CACHE_PAGE_BYTES, g_cache.slot_count);

    populate(g_cache.buckets, g_cache.bucket_count * sizeof(struct bucket) + slots * sizeof(struct slot));
    populate(g_cache.pages, slots * CACHE_PAGE_BYTES);
}

static uint64_t hash_of(struct page_key key)
{
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    uint64_t hash = (key.snapshot * golden_ratio + key.page) * golden_ratio;

    return (hash ^ hash >> 32) * golden_ratio;
}

static _Atomic uint64_t *entries_for(uint64_t hash)
{
    return g_cache.buckets[(uint32_t)(hash ^ hash >> 32) % g_cache.bucket_count].entries;
}

static uint64_t entry_for(uint64_t hash, const struct slot *slot)
{
    return (hash >> 32 | 1) << 32 | (slot - g_cache.slots);
}

/* `use` is READING or WRITING. Subtract it from the users afterwards. */
static bool begin_use(struct slot *slot, unsigned use)
{
    unsigned before = atomic_fetch_add(&slot->users, 1);

    if (use == READING ? before < WRITING
                       : before == 0 && atomic_compare_exchange_strong(&slot->users, &(unsigned){1}, WRITING))
        return true;
    slot->users--;
    return false;
}

static struct slot *find(struct page_key key, unsigned use)
{
    uint64_t hash = hash_of(key);
    _Atomic uint64_t *entries = entries_for(hash);

    for (int i = 0; i < BUCKET_ENTRIES; i++) {
        uint64_t entry = entries[i];
        struct slot *slot = &g_cache.slots[(uint32_t)entry];

        if (entry != entry_for(hash, slot) || !begin_use(slot, use))
            continue;
        if (slot->key.snapshot == key.snapshot && slot->key.page == key.page)
            return slot;
        slot->users -= use;
    }
    return NULL;
}

/* Replaces the first entry that equals `old` in the hash's bucket, if there is one. */
static void replace_entry(uint64_t hash, uint64_t old, uint64_t new)
{
    _Atomic uint64_t *entries = entries_for(hash);

    for (int i = 0; i < BUCKET_ENTRIES; i++) {
        if (entries[i] == old && atomic_compare_exchange_strong(&entries[i], &(uint64_t){old}, new))
            return;
    }
}

/* Returns an empty slot for the key, to be written, or NULL. */
static struct slot *take_slot(struct page_key key)
{
    for (int tried = 0; tried < MAX_SLOTS_TRIED; tried++) {
        struct slot *slot = &g_cache.slots[g_cache.slots_passed++ % g_cache.slot_count];

        if (atomic_exchange(&slot->was_read, false) || !begin_use(slot, WRITING))
            continue;
        if (slot->key.snapshot)
            replace_entry(hash_of(slot->key), entry_for(hash_of(slot->key), slot), 0);
        slot->key = key;
        slot->sectors = 0;
        replace_entry(hash_of(key), 0, entry_for(hash_of(key), slot));
        return slot;
    }
    return NULL;
}

/* The bits of the sectors from `first` up to, and without, `end`. */
static uint8_t sector_bits(unsigned first, unsigned end)
{
    return first < end ? (1u << end) - (1u << first) : 0;
}

static bool read_page(struct page_key key, unsigned start, unsigned length, struct span *data)
{
    uint8_t needed = sector_bits(start / SECTOR_BYTES, spdk_divide_round_up(start + length, SECTOR_BYTES));
    struct slot *slot = find(key, READING);

    if (!slot)
        return false;
    bool has_all = (slot->sectors & needed) == needed;
    if (has_all) {
        span_scatter(data, g_cache.pages[slot - g_cache.slots] + start, length);
        atomic_store_explicit(&slot->was_read, true, memory_order_relaxed);
    }
    slot->users--;
    return has_all;
}

size_t cache_read(uint64_t snapshot, uint64_t offset, struct span data)
{
    size_t done = 0;

    while (data.length && cache_exists()) {
        unsigned start = (offset + done) % CACHE_PAGE_BYTES, length = spdk_min(data.length, CACHE_PAGE_BYTES - start);

        if (!read_page((struct page_key){snapshot, (offset + done) / CACHE_PAGE_BYTES}, start, length, &data))
            break;
        done += length;
    }
    if (done)
        g_cache.by_cpu[(unsigned)sched_getcpu() % COUNTER_SETS].hit_bytes += done;
    return done;
}

void cache_add(uint64_t snapshot, uint64_t offset, struct span data)
{
    while (data.length && cache_exists()) {
        unsigned start = offset % CACHE_PAGE_BYTES, length = spdk_min(data.length, CACHE_PAGE_BYTES - start);
        struct page_key key = {snapshot, offset / CACHE_PAGE_BYTES};
        struct slot *slot = find(key, WRITING) ?: take_slot(key);

        if (!slot)
            return;
        span_gather(&data, g_cache.pages[slot - g_cache.slots] + start, length);
        slot->sectors |= sector_bits(spdk_divide_round_up(start, SECTOR_BYTES), (start + length) / SECTOR_BYTES);
        slot->users -= WRITING;
        offset += length;
    }
}

void cache_count_miss(uint64_t bytes)
{
    g_cache.by_cpu[(unsigned)sched_getcpu() % COUNTER_SETS].missed_bytes += bytes;
}

struct cache_counts cache_count(void)
{
    struct cache_counts counts = {cache_capacity(),
                                  spdk_min(g_cache.slots_passed, g_cache.slot_count) * CACHE_PAGE_BYTES};

    for (int i = 0; i < COUNTER_SETS; i++) {
        counts.hit_bytes += g_cache.by_cpu[i].hit_bytes;
        counts.missed_bytes += g_cache.by_cpu[i].missed_bytes;
    }
    return counts;
}
