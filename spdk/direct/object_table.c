#include "direct/object_table.h"

#define ANY_STATE 0xf

/* From Ceph's src/include/rbd/object_map_types.h. The others are a removal under way, and a clean object. */
enum {
    STORED_NONEXISTENT = 0,
    STORED_EXISTS = 1
};

struct object_table *object_table_create(uint64_t count)
{
    struct object_table *table = calloc(1, sizeof(*table) + (count / 32 + 1) * sizeof(table->words[0]));

    if (table) {
        table->references = 1;
        table->count = count;
        table->loaded_pages = object_bits_create(count / OBJECTS_PER_PAGE, 0);
    }
    return table;
}

void object_table_put(struct object_table *table)
{
    if (table && --table->references == 0) {
        free(table->loaded_pages.words);
        free(table);
    }
}

/* `from` has a bit for each state that may be replaced. It writes only on a change, to spare the cache line. */
static void replace(struct object_table *table, uint64_t object, unsigned from, enum object_state to)
{
    if (object >= table->count)
        return;
    _Atomic uint64_t *word = &table->words[object / 32];
    unsigned shift = object % 32 * 2;
    uint64_t old = *word, state;

    do {
        state = old >> shift & 3;
    } while (state != to && from & 1u << state &&
             !atomic_compare_exchange_weak(word, &old, old ^ (state ^ to) << shift));
}

void object_table_set(struct object_table *table, uint64_t object, enum object_state state)
{
    replace(table, object, ANY_STATE, state);
}

void object_table_learn(struct object_table *table, uint64_t object, enum object_state state)
{
    replace(table, object, 1u << OBJECT_UNKNOWN, state);
}

void object_table_note_change(struct object_table *table, uint64_t object)
{
    replace(table, object, ANY_STATE & ~(1u << OBJECT_DIRTY), OBJECT_CHANGED);
}

void object_table_learn_page(struct object_table *table, uint64_t object, struct reader header, struct reader states)
{
    uint64_t page = object / OBJECTS_PER_PAGE, first = page * OBJECTS_PER_PAGE;
    bool is_known_format = get_u32(&header) == STORED_HEADER_BYTES - 4 && get_u8(&header) == 1;

    get_bytes(&header, 1 + 4);
    /* Checksums follow the last state. */
    uint64_t stored_count = is_known_format ? get_u64(&header) : 0;
    for (uint64_t i = 0; i < OBJECTS_PER_PAGE && first + i < stored_count && i / 4 < states.left; i++) {
        unsigned stored = states.next[i / 4] >> (3 - i % 4) * 2 & 3;

        if (stored == STORED_NONEXISTENT || stored == STORED_EXISTS)
            object_table_learn(table, first + i, stored == STORED_EXISTS ? OBJECT_DIRTY : OBJECT_ABSENT);
    }
    object_bits_assign(&table->loaded_pages, page, page, true);
}
