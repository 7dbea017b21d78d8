/* The table of objects against stored maps, whole and mangled. */
#include "tests/test.h"

#include "direct/object_table.h"

static const enum object_state LEARNT[] = {OBJECT_ABSENT, OBJECT_DIRTY, OBJECT_UNKNOWN, OBJECT_UNKNOWN};

static struct reader make_header(uint8_t *room, uint64_t count)
{
    uint8_t *at = room;

    put_u32(&at, STORED_HEADER_BYTES - 4);
    put_version(&at, 1, 1, 8);
    put_u64(&at, count);
    return (struct reader){room, at - room};
}

/* Of exactly that size, so that the sanitizer sees a read past its end. */
static uint8_t *random_bytes(size_t length)
{
    uint8_t *bytes = malloc(length);

    for (size_t i = 0; i < length; i++)
        bytes[i] = random();
    return bytes;
}

TEST(a_page_teaches_only_what_it_holds_and_yields_to_changes)
{
    for (unsigned seed = 0; seed < 12; seed++) {
        srandom(seed);
        uint64_t count = 1 + below(2 * OBJECTS_PER_PAGE), stored_count = below(2) ? count : below(3 * OBJECTS_PER_PAGE);
        uint64_t wanted = below(count), first = wanted - wanted % OBJECTS_PER_PAGE;
        size_t length = below(2) ? STORED_PAGE_BYTES : below(STORED_PAGE_BYTES);
        uint8_t header[STORED_HEADER_BYTES], *states = random_bytes(length);
        struct object_table *table = object_table_create(count);

        object_table_note_change(table, wanted);
        assert_true(object_table_lacks_page(table, wanted));
        object_table_learn_page(table, wanted, make_header(header, stored_count), (struct reader){states, length});
        assert_false(object_table_lacks_page(table, wanted));
        for (uint64_t object = 0; object < count; object++) {
            uint64_t i = object - first;
            bool told = object >= first && object < stored_count && i / 4 < length;
            enum object_state expected = told ? LEARNT[states[i / 4] << i % 4 * 2 >> 6 & 3] : OBJECT_UNKNOWN;

            assert_true(object_state(table, object) == (object == wanted ? OBJECT_CHANGED : expected));
        }
        object_table_put(table);
        free(states);
    }
}

TEST(a_mangled_header_teaches_nothing)
{
    const uint8_t all_missing[16] = {0};

    for (unsigned seed = 0; seed < 1000; seed++) {
        srandom(seed);
        uint8_t room[STORED_HEADER_BYTES];
        struct reader header = make_header(room, 64);
        struct object_table *table = object_table_create(64);

        if (below(2))
            header.left = below(header.left);
        else
            room[below(5)] ^= 1 + below(255);
        object_table_learn_page(table, 0, header, (struct reader){all_missing, sizeof(all_missing)});
        assert_int_equal(object_state(table, below(64)), OBJECT_UNKNOWN);
        object_table_put(table);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_page_teaches_only_what_it_holds_and_yields_to_changes),
        cmocka_unit_test(a_mangled_header_teaches_nothing),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
