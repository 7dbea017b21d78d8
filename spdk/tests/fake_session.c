#include "tests/fake_session.h"

#include <stdlib.h>
#include <string.h>

const struct ceph_map *g_fake_map;
const uint8_t FAKE_SECRET[CEPH_SECRET_BYTES] = "sixteen-byte keyfirst nonce!other nonce";
size_t g_fake_map_bytes;

bool ceph_map_refresh(struct ceph_session *session, const struct ceph_map **map)
{
    bool changed = *map != g_fake_map;

    *map = g_fake_map;
    return changed;
}

void ceph_map_release(const struct ceph_map *map)
{
}

void ceph_session_take_maps(struct ceph_session *session, void *front, uint32_t length, uint16_t version)
{
    g_fake_map_bytes += length;
    free(front);
}

uint32_t ceph_locate(const struct ceph_pool *pool, const char *key, size_t length, uint32_t *hash)
{
    char digits[5] = "";

    *hash = strtoul(memcpy(digits, key + length - 4, 4), NULL, 16);
    return *hash % pool->pg_count;
}

struct ceph_pg_route ceph_route_pg(const struct ceph_pool *pool, uint32_t pg)
{
    return ((const struct ceph_pg_route *)pool->pgs)[pg];
}

uint64_t ceph_session_global_id(const struct ceph_session *session)
{
    return 1;
}

uint64_t ceph_supported_features(void)
{
    return 0;
}

struct ceph_authorizer *ceph_authorizer_create(struct ceph_session *session)
{
    return malloc(1);
}

void ceph_authorizer_destroy(struct ceph_authorizer *authorizer)
{
    free(authorizer);
}

uint32_t ceph_authorizer_method(const struct ceph_authorizer *authorizer)
{
    return 2;
}

uint32_t ceph_authorizer_modes(const struct ceph_authorizer *authorizer, uint32_t modes[CEPH_MODE_COUNT])
{
    modes[0] = CEPH_MODE_CRC;
    modes[1] = CEPH_MODE_SECURE;
    return CEPH_MODE_COUNT;
}

const void *ceph_authorizer_payload(struct ceph_authorizer *authorizer, uint32_t *length)
{
    static const uint8_t PAYLOAD[300];

    *length = sizeof(PAYLOAD);
    return PAYLOAD;
}

/* Reads them all, so that a sanitizer sees a length that is wrong. */
static bool touch(const void *bytes, uint32_t length)
{
    for (uint32_t i = 0; i < length; i++)
        ((const volatile uint8_t *)bytes)[i];
    return true;
}

bool ceph_authorizer_answer_challenge(struct ceph_authorizer *authorizer, const void *challenge, uint32_t length)
{
    return touch(challenge, length);
}

bool ceph_authorizer_verify_reply(struct ceph_authorizer *authorizer, const void *reply, uint32_t length,
                                  uint8_t secret[CEPH_SECRET_BYTES])
{
    if (secret)
        memcpy(secret, FAKE_SECRET, CEPH_SECRET_BYTES);
    return touch(reply, length);
}

void ceph_authorizer_sign(struct ceph_authorizer *authorizer, const void *bytes, uint32_t length,
                          uint8_t signature[CEPH_SIGNATURE_BYTES])
{
    memset(signature, 0, CEPH_SIGNATURE_BYTES);
}
