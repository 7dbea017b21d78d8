/* What is known of each of an image's objects, in two bits. Any thread may use it. */
#pragma once

#include "msgr/wire.h"
#include "util/object_bits.h"

/* The stored object map is read a page at a time, when first needed: 64 KiB, for 1 TiB of 4 MiB objects. */
#define OBJECTS_PER_PAGE (256 * 1024)
#define STORED_PAGE_BYTES (OBJECTS_PER_PAGE / 4)

enum object_state {
    OBJECT_UNKNOWN,
    OBJECT_ABSENT,  /* it reads as a missing object does: from the parent, or as zeros */
    OBJECT_DIRTY,   /* librbd has marked it so in the object map, since the last snapshot */
    OBJECT_CHANGED, /* neither, and older news of it may be false by now */
};

struct object_table {
    atomic_uint references;
    uint64_t count;
    struct object_bits loaded_pages;
    _Atomic uint64_t words[];
};

/* With one reference, or NULL. */
struct object_table *object_table_create(uint64_t count);
void object_table_put(struct object_table *table);

/* Objects beyond the end count as changed, and stay so. */
static inline enum object_state object_state(const struct object_table *table, uint64_t object)
{
    return object < table->count ? table->words[object / 32] >> object % 32 * 2 & 3 : OBJECT_CHANGED;
}

static inline bool object_table_lacks_page(const struct object_table *table, uint64_t object)
{
    uint64_t page = object / OBJECTS_PER_PAGE;

    return page < table->loaded_pages.count && !object_bits_test(&table->loaded_pages, page);
}

/* For what has just become true. */
void object_table_set(struct object_table *table, uint64_t object, enum object_state state);

/* For what was true at some time since the table was made. It yields to all else. */
void object_table_learn(struct object_table *table, uint64_t object, enum object_state state);

/* librbd may create the object. One that is dirty stays so. */
void object_table_note_change(struct object_table *table, uint64_t object);

/*
 * Learns the page that has this object from a stored map, a BitVector<2> of Ceph's: `header` is its start, and `states`
 * that page of what follows. If they are malformed or empty, it learns nothing. Either way the page counts as loaded.
 */
#define STORED_HEADER_BYTES (4 + 1 + 1 + 4 + 8)
void object_table_learn_page(struct object_table *table, uint64_t object, struct reader header, struct reader states);
