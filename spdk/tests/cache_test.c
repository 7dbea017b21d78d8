/* The cache of parents against a model, alone and from several threads. */
#include "tests/test.h"

#include "direct/cache.h"

#define CACHE_BYTES (1024 * 1024)
#define LONGEST (5 * CACHE_PAGE_BYTES)

static uint8_t true_byte(uint64_t snapshot, uint64_t offset)
{
    return (snapshot * 1000003 + offset) * 2654435761u >> 13;
}

/* Reads as a clone would, and adds what was missing. Returns how much the cache had, or -1 if that was wrong. */
static ssize_t read_through(uint64_t snapshot, uint64_t offset, size_t length, size_t cut)
{
    uint8_t bytes[LONGEST];
    struct iovec iovs[] = {{bytes, cut}, {bytes + cut, length - cut}};
    size_t found = cache_read(snapshot, offset, (struct span){iovs, 0, length});

    for (size_t i = 0; i < length; i++) {
        if (i < found && bytes[i] != true_byte(snapshot, offset + i))
            return -1;
        bytes[i] = true_byte(snapshot, offset + i);
    }
    if (found < length)
        cache_add(snapshot, offset + found, (struct span){iovs, found, length - found});
    return found;
}

/* Returns how many bytes were found, or NULL at a wrong one. */
static void *read_at_random(void *seed)
{
    size_t total = 0;

    for (int i = 0; i < 10000; i++) {
        size_t grain = rand_r(seed) % 8 ? 512 : 1, length = grain * (1 + rand_r(seed) % (LONGEST / grain));
        uint64_t snapshot = 1 + rand_r(seed) % 3, offset = rand_r(seed) % (CACHE_BYTES / grain) * grain;
        ssize_t found = read_through(snapshot, offset, length, rand_r(seed) % length);

        if (found < 0)
            return NULL;
        total += found;
    }
    return (void *)total;
}

TEST(it_gives_only_the_bytes_of_that_snapshot_and_place)
{
    unsigned seeds[] = {1, 2, 3, 4};
    pthread_t threads[SPDK_COUNTOF(seeds)];
    void *found;

    for (size_t i = 0; i < SPDK_COUNTOF(seeds); i++)
        pthread_create(&threads[i], NULL, read_at_random, &seeds[i]);
    for (size_t i = 0; i < SPDK_COUNTOF(seeds); i++) {
        pthread_join(threads[i], &found);
        assert_true((size_t)found > CACHE_BYTES);
    }
    assert_uint_in_range(cache_count().used_bytes, CACHE_BYTES * 9 / 10, CACHE_BYTES);
}

TEST(sectors_add_up_to_a_page)
{
    for (uint64_t offset = 0; offset < CACHE_PAGE_BYTES; offset += 512)
        assert_int_equal(read_through(10, offset, 512, 0), 0);
    assert_int_equal(read_through(10, 0, CACHE_PAGE_BYTES, 7), CACHE_PAGE_BYTES);
}

TEST(pages_in_use_outlast_a_scan)
{
    size_t found = 0, pages = 10 * CACHE_BYTES / CACHE_PAGE_BYTES, hot = 16;

    for (size_t page = 0; page < pages; page++) {
        read_through(20, page * CACHE_PAGE_BYTES, CACHE_PAGE_BYTES, 0);
        found += read_through(21, page % hot * CACHE_PAGE_BYTES, CACHE_PAGE_BYTES, 0) > 0;
    }
    assert_true(found >= pages - 3 * hot);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_gives_only_the_bytes_of_that_snapshot_and_place),
        cmocka_unit_test(sectors_add_up_to_a_page),
        cmocka_unit_test(pages_in_use_outlast_a_scan),
    };

    return cache_create(CACHE_BYTES) ? cmocka_run_group_tests(tests, NULL, NULL) : 1;
}
