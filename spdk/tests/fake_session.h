/* Stands in for Ceph's own code where there is no cluster. Its cephx accepts anything, and signs with zeros. */
#pragma once

#include "ceph/session.h"

/* What the next ceph_map_refresh() finds. Object N is in PG N modulo the pool's count. */
extern const struct ceph_map *g_fake_map;

/* A pool's `pgs`, from an array of routes. */
#define FAKE_PG_TABLE(routes) ((const struct ceph_pg_table *)(routes))

/* The secret of every secure connection. */
extern const uint8_t FAKE_SECRET[CEPH_SECRET_BYTES];

/* The bytes of maps that OSDs have sent. */
extern size_t g_fake_map_bytes;
