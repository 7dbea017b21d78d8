/*
 * What the direct path takes from Ceph's own code: placement and authentication. None of it has a C API.
 *
 * A session is a monitor client with an identity of its own, so its request ids are never librbd's. There is one for
 * each cluster and user, and it lasts as long as the process.
 */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CEPH_SIGNATURE_BYTES 32
#define CEPH_SECRET_BYTES 40 /* of a connection in secure mode: a key and a nonce for each direction */

enum ceph_connection_mode {
    CEPH_MODE_CRC = 1,
    CEPH_MODE_SECURE = 2,
    CEPH_MODE_COUNT = 2
};

struct ceph_session;
struct ceph_authorizer;
struct ceph_fullness;
struct ceph_pg_table;

struct ceph_address {
    uint32_t type; /* 0 for no address */
    uint32_t nonce;
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } socket;
};

struct ceph_osd {
    struct ceph_address address; /* for msgr2; none while the OSD is down */
    uint32_t up_since;           /* an epoch, or 0 while it is down */
};

#define CEPH_NO_SHARD (-1)

struct ceph_pg_route {
    int32_t primary : 24; /* -1 while there is none */
    int32_t shard : 8;    /* the primary's part of an erasure-coded PG; CEPH_NO_SHARD in a replicated pool */
    uint32_t since;       /* OSDs may silently drop a request from an epoch before this one */
};

struct ceph_pool {
    int64_t id;
    const char *obstacle; /* why only librbd may use this pool, or NULL */
    bool reads_paused, writes_paused, full;
    uint32_t refused_before; /* OSDs are sure to drop a request from an epoch before this one */
    uint32_t hash_type, pg_count, pg_mask;
    const struct ceph_pg_table *pgs; /* NULL if no request may go to the pool, not even a resend */
};

/* Never changes once published. */
struct ceph_map {
    uint32_t epoch;
    uint32_t pool_count, osd_count;
    const struct ceph_pool *pools;
    const struct ceph_osd *osds;
};

/* These three block. `cct` is the rados_cct() of a connected client. On failure, *obstacle says why. */
struct ceph_session *ceph_session_open(void *cct, const char *fsid, const char **obstacle);
int ceph_session_follow_pool(struct ceph_session *session, int64_t pool);
int ceph_session_await_latest_map(struct ceph_session *session);

/* Blocks. Follows whether a pool is full, by its quota or by its OSDs, for as long as the session lasts. */
const struct ceph_fullness *ceph_session_follow_fullness(struct ceph_session *session, int64_t pool);
/* Takes no lock. How often the pool has become full or ceased to be, so it is odd while it is full. 0 for NULL. */
uint32_t ceph_fullness_changes(const struct ceph_fullness *fullness);

/* NULL if that client's session has not been opened. */
struct ceph_session *ceph_session_find(void *cct, const char *fsid);

/* Does not block. Takes over `front`, which is from malloc() and holds an MOSDMap that an OSD sent. */
void ceph_session_take_maps(struct ceph_session *session, void *front, uint32_t length, uint16_t version);

/* For a connected rados_t. Replaces its connections to OSDs that stop answering, and says so on a thread of its own. */
void ceph_watch_for_stalls(void *rados, void (*restarted)(uint32_t osd));

uint64_t ceph_session_global_id(const struct ceph_session *session);
uint64_t ceph_supported_features(void);
bool ceph_parse_address(const char *text, struct ceph_address *address);

/* Replaces the caller's reference (NULL at first) by one to the newest map. Takes no lock if it is the newest. */
bool ceph_map_refresh(struct ceph_session *session, const struct ceph_map **map);
void ceph_map_release(const struct ceph_map *map);

/* NULL unless the session follows that pool. */
static inline const struct ceph_pool *ceph_find_pool(const struct ceph_map *map, int64_t id)
{
    for (uint32_t i = 0; i < map->pool_count; i++) {
        if (map->pools[i].id == id)
            return &map->pools[i];
    }
    return NULL;
}

/* `key` is the object's name, after its namespace and a unit separator if it has one. Returns the PG's number. */
uint32_t ceph_locate(const struct ceph_pool *pool, const char *key, size_t length, uint32_t *hash);

/* For a pool that has `pgs`. Takes no lock. The first call for a PG after a change of placement runs CRUSH once. */
struct ceph_pg_route ceph_route_pg(const struct ceph_pool *pool, uint32_t pg);

/* Proves our identity on one connection to an OSD. NULL while the session has no ticket. */
struct ceph_authorizer *ceph_authorizer_create(struct ceph_session *session);
void ceph_authorizer_destroy(struct ceph_authorizer *authorizer);
uint32_t ceph_authorizer_method(const struct ceph_authorizer *authorizer);
/* The modes that ms_client_mode allows, in order of preference. Returns their number. */
uint32_t ceph_authorizer_modes(const struct ceph_authorizer *authorizer, uint32_t modes[CEPH_MODE_COUNT]);
const void *ceph_authorizer_payload(struct ceph_authorizer *authorizer, uint32_t *length);
bool ceph_authorizer_answer_challenge(struct ceph_authorizer *authorizer, const void *challenge, uint32_t length);
/* With a `secret`, it also fails unless the reply holds one. */
bool ceph_authorizer_verify_reply(struct ceph_authorizer *authorizer, const void *reply, uint32_t length,
                                  uint8_t secret[CEPH_SECRET_BYTES]);
void ceph_authorizer_sign(struct ceph_authorizer *authorizer, const void *bytes, uint32_t length,
                          uint8_t signature[CEPH_SIGNATURE_BYTES]);

#ifdef __cplusplus
}
#endif
