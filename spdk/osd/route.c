#include "osd/route.h"

static bool has_primary(const struct ceph_map *map, const struct route *route)
{
    return (uint32_t)route->pg.primary < map->osd_count;
}

struct route route_find(const struct ceph_map *map, const struct osd_call *call)
{
    struct route route = {.pool = ceph_find_pool(map, call->objects->pool)};
    char key[OSD_MAX_KEY_BYTES];

    if (!route.pool || !route.pool->pgs)
        return (struct route){0};
    route.pg_number = ceph_locate(route.pool, key, osd_placement_key(call, key), &route.hash);
    route.pg = ceph_route_pg(route.pool, route.pg_number);
    bool paused = call->access == OSD_WRITES ? route.pool->writes_paused : route.pool->reads_paused;
    route.open = !paused && has_primary(map, &route) && map->osds[route.pg.primary].address.type != 0;
    route.full = call->access == OSD_WRITES && route.pool->full;
    return route;
}

bool route_may_have_dropped(const struct route *route, const struct osd_request *request)
{
    return !route->pool || route->pg.since > request->envelope.epoch;
}

/*
 * What Ceph's PG::can_discard_op() is sure of, which is less than a PG's `since` says: an OSD drops a request that is
 * older than its turn as the primary, or than the pool's last_force_op_resend. Copies before the last one are void
 * already, since it went to a new primary, or on a connection that replaced theirs.
 */
static bool last_copy_is_void(const struct ceph_map *map, const struct route *route, const struct osd_request *request)
{
    return route->pool->refused_before > request->exposed.epoch ||
           (uint32_t)route->pg.primary != request->exposed.osd ||
           map->osds[request->exposed.osd].up_since > request->exposed.epoch;
}

enum resend_verdict route_judge_resend(const struct ceph_map *map, const struct route *route,
                                       const struct osd_request *request, enum primary_state primary)
{
    if (!route->pool)
        return RESEND_NEVER; /* the pool is gone, or fails all I/O */
    bool lacks_msgr2 = has_primary(map, route) && map->osds[route->pg.primary].address.type == 0;
    bool only_librbd_can = route->pool->obstacle || lacks_msgr2 || primary == PRIMARY_REFUSES_US;
    if (only_librbd_can && last_copy_is_void(map, route, request))
        return RESEND_NEVER;
    return route->open && primary == PRIMARY_READY ? RESEND_NOW : RESEND_LATER;
}
