/* Ceph's encoding: little-endian, unaligned, with lengths in front. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "integers are copied to and from the wire as they are");

/* Reading past the end sets `failed` and gives zeros, so a decoder checks once, when it is done. */
struct reader {
    const uint8_t *next;
    size_t left;
    bool failed;
};

static inline const uint8_t *get_bytes(struct reader *reader, size_t length)
{
    const uint8_t *bytes = reader->next;

    if (length > reader->left) {
        *reader = (struct reader){.failed = true};
        return NULL;
    }
    if (length)
        reader->next += length;
    reader->left -= length;
    return bytes;
}

/* Writers have no bounds: each encoder states the room that it needs. */
static inline void put_bytes(uint8_t **at, const void *bytes, size_t length)
{
    if (length)
        memcpy(*at, bytes, length);
    *at += length;
}

static inline void put_zeros(uint8_t **at, size_t length)
{
    memset(*at, 0, length);
    *at += length;
}

#define WIRE_INTEGER(bits)                                                                                             \
    static inline uint##bits##_t get_u##bits(struct reader *reader)                                                    \
    {                                                                                                                  \
        uint##bits##_t value = 0;                                                                                      \
        const uint8_t *bytes = get_bytes(reader, sizeof(value));                                                       \
        if (bytes)                                                                                                     \
            memcpy(&value, bytes, sizeof(value));                                                                      \
        return value;                                                                                                  \
    }                                                                                                                  \
    static inline void put_u##bits(uint8_t **at, uint##bits##_t value)                                                 \
    {                                                                                                                  \
        put_bytes(at, &value, sizeof(value));                                                                          \
    }

WIRE_INTEGER(8)
WIRE_INTEGER(16)
WIRE_INTEGER(32)
WIRE_INTEGER(64)

static inline const uint8_t *get_blob(struct reader *reader, uint32_t *length)
{
    *length = get_u32(reader);
    return get_bytes(reader, *length);
}

static inline void put_blob(uint8_t **at, const void *bytes, uint32_t length)
{
    put_u32(at, length);
    put_bytes(at, bytes, length);
}

/* What precedes a versioned structure of `length` bytes. */
static inline void put_version(uint8_t **at, uint8_t version, uint8_t oldest_reader, uint32_t length)
{
    put_u8(at, version);
    put_u8(at, oldest_reader);
    put_u32(at, length);
}
