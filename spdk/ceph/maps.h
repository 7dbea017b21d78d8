// C++: follows the OSD map, and makes the view of it that reactors read. It needs no cluster, so it is tested alone.
#pragma once

#include "session.h"

// GCC takes the short leaves of Ceph's B-tree for whole nodes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Warray-bounds"
#include "messages/MOSDMap.h"
#include "osd/OSDMap.h"
#pragma GCC diagnostic pop

// An OSD can hold several shards of an erasure-coded PG, each a PG of its own to it, and only one of them takes
// requests. That is the first in the order in which the map stores a pg_temp: with allow_ec_optimizations, the shards
// that are fit to be the primary come before the others. Objecter::_calc_target() and PeeringState choose in the same
// way.
inline ceph_pg_route find_primary(const OSDMap &map, pg_t pg)
{
    const pg_pool_t &pool = *map.get_pg_pool(pg.pool());
    std::vector<int> acting;
    int primary;

    map.pg_to_acting_osds(pg, &acting, &primary);
    if (!pool.is_erasure())
        return {primary, CEPH_NO_SHARD, map.get_epoch()};
    if (map.has_pgtemp(pg))
        acting = map.pgtemp_primaryfirst(pool, acting);
    auto place = std::ranges::find(acting, primary);
    if (place == acting.end())
        return {-1, CEPH_NO_SHARD, map.get_epoch()};
    return {primary, map.pgtemp_undo_primaryfirst(pool, pg, shard_id_t(place - acting.begin())).id, map.get_epoch()};
}

// One pool's PG-to-primary table. Mapping 100,000 PGs takes about a second, so each is mapped when a request first
// needs it, as librados does. An entry is a function of a map that never changes, so any thread may fill it in.
struct ceph_pg_table {
    // All zeros until it is filled in, since no epoch is 0.
    using Entries = std::vector<std::atomic<uint64_t>>;

    std::shared_ptr<const OSDMap> map;
    std::shared_ptr<Entries> entries;
    std::shared_ptr<const Entries> earlier; // those of the table just before, if requests outlast the change

    ceph_pg_route route(int64_t pool, uint32_t pg) const
    {
        uint64_t entry = (*entries)[pg].load(std::memory_order_relaxed);

        return entry ? std::bit_cast<ceph_pg_route>(entry) : fill_in(pool, pg);
    }

  private:
    ceph_pg_route fill_in(int64_t pool, uint32_t pg) const
    {
        ceph_pg_route found = find_primary(*map, pg_t(pg, pool));
        uint64_t first = 0;

        // Reactors look up their requests in each map that they see. One that missed a map resends, to be safe.
        auto before = std::bit_cast<ceph_pg_route>(earlier ? (*earlier)[pg].load(std::memory_order_relaxed) : 0);
        // A primary keeps its requests through all other changes of the acting set, and runs them again after peering.
        if (before.since && before.primary == found.primary && before.shard == found.shard)
            found.since = before.since;
        if (!(*entries)[pg].compare_exchange_strong(first, std::bit_cast<uint64_t>(found), std::memory_order_relaxed))
            return std::bit_cast<ceph_pg_route>(first);
        return found;
    }
};

struct ceph_fullness {
    std::atomic<uint32_t> changes{0};

    void note(bool full)
    {
        if (full != (changes % 2 == 1))
            changes++;
    }
};

inline ceph_address export_address(const entity_addr_t &from)
{
    ceph_address to{};

    if (from.get_family() == AF_INET || from.get_family() == AF_INET6) {
        to.type = from.get_type();
        to.nonce = from.get_nonce();
        memcpy(&to.socket, from.get_sockaddr(), from.get_sockaddr_len());
    }
    return to;
}

inline bool has_known_type(const pg_pool_t &pool)
{
    return pool.is_replicated() || pool.is_erasure();
}

inline const char *pool_obstacle(const pg_pool_t *pool)
{
    if (!pool)
        return "the pool does not exist";
    if (!has_known_type(*pool))
        return "the pool is neither replicated nor erasure-coded";
    if (pool->is_tier() || pool->has_tiers())
        return "the pool has a cache tier";
    return pool->has_flag(pg_pool_t::FLAG_EIO) ? "the pool has the eio flag" : nullptr;
}

inline bool is_full(const OSDMap &map, int64_t id)
{
    const pg_pool_t *pool = map.get_pg_pool(id);

    return pool && (map.test_flag(CEPH_OSDMAP_FULL) || pool->has_flag(pg_pool_t::FLAG_FULL));
}

// One pool, from an epoch that may have changed its placement until the next such epoch.
struct Placement {
    ceph_pool pool{};
    ceph_pg_table table;
    // A change in any of these can make OSDs drop requests that are on their way.
    std::tuple<unsigned, unsigned, epoch_t, bool, bool, bool> resend_causes;

    // `before` is the placement just before, unless we have missed one.
    Placement(const std::shared_ptr<const OSDMap> &map, int64_t id, const Placement *before)
    {
        const pg_pool_t *info = map->get_pg_pool(id);

        pool.id = id;
        pool.obstacle = pool_obstacle(info);
        // A write that was sent before the pool got a cache tier must still be seen through, so that keeps its table.
        if (!info || !has_known_type(*info) || info->has_flag(pg_pool_t::FLAG_EIO))
            return;
        pool.refused_before = info->get_last_force_op_resend();
        pool.reads_paused = map->test_flag(CEPH_OSDMAP_PAUSERD);
        pool.writes_paused = map->test_flag(CEPH_OSDMAP_PAUSEWR);
        pool.full = is_full(*map, id);
        pool.hash_type = info->object_hash;
        pool.pg_count = info->get_pg_num();
        pool.pg_mask = info->get_pg_num_mask();
        resend_causes = {pool.pg_count,     info->get_pg_num_pending(), info->get_last_force_op_resend(),
                         pool.reads_paused, pool.writes_paused,         pool.full};
        table.map = map;
        table.entries = std::make_shared<ceph_pg_table::Entries>(pool.pg_count);
        if (before && before->resend_causes == resend_causes)
            table.earlier = before->table.entries;
        pool.pgs = &table;
    }
};

using Placements = std::map<int64_t, std::shared_ptr<const Placement>>;

struct PublishedMap : ceph_map {
    mutable std::atomic<unsigned> readers{0};
    Placements placements;
    std::vector<ceph_pool> pool_storage;
    std::vector<ceph_osd> osd_storage;

    PublishedMap(const OSDMap &map, const Placements &tables) : placements(tables), osd_storage(map.get_max_osd())
    {
        for (const auto &[id, placement] : placements)
            pool_storage.push_back(placement->pool);
        for (int osd = 0; osd < map.get_max_osd(); osd++) {
            if (map.is_up(osd))
                osd_storage[osd] = {export_address(map.get_addrs(osd).msgr2_addr()), map.get_up_from(osd)};
        }
        epoch = map.get_epoch();
        pool_count = pool_storage.size();
        osd_count = osd_storage.size();
        pools = pool_storage.data();
        osds = osd_storage.data();
    }
};

// Compares with a change that has only the fields that are known to be harmless, so any other field counts.
inline bool may_change_placement(const OSDMap::Incremental &change)
{
    constexpr uint64_t FEATURES = CEPH_FEATURES_SUPPORTED_DEFAULT | CEPH_FEATURE_RESERVED;
    OSDMap::Incremental harmless(change.epoch);
    ceph::bufferlist whole, part;

    harmless.fsid = change.fsid;
    harmless.modified = change.modified;
    harmless.encode_features = change.encode_features;
    harmless.full_crc = change.full_crc;
    harmless.new_blocklist = change.new_blocklist;
    harmless.old_blocklist = change.old_blocklist;
    harmless.new_range_blocklist = change.new_range_blocklist;
    harmless.old_range_blocklist = change.old_range_blocklist;
    harmless.new_up_thru = change.new_up_thru;
    harmless.new_purged_snaps = change.new_purged_snaps;
    change.encode(whole, FEATURES);
    harmless.encode(part, FEATURES);
    return !whole.contents_equal(part);
}

// The newest OSD map, and the placement of the pools in use. Its owner serializes all calls.
class Maps
{
  public:
    epoch_t epoch() const
    {
        return newest->get_epoch();
    }

    bool follows(int64_t pool) const
    {
        return placements.count(pool);
    }

    void follow(int64_t pool)
    {
        placements[pool] = std::make_shared<Placement>(frozen(), pool, nullptr);
    }

    const ceph_fullness &follow_fullness(int64_t pool)
    {
        fullness[pool].note(is_full(*newest, pool));
        return fullness[pool];
    }

    // Returns whether there was a newer map in it.
    bool take(MOSDMap &message)
    {
        epoch_t before = epoch();
        unsigned changes = 0; // epochs that may have changed placement

        for (epoch_t next = std::max(before + 1, message.get_first()); next <= message.get_last(); next++) {
            if (message.maps.count(next)) {
                changes += next - epoch();
                replace(message.maps[next]);
            } else if (message.incremental_maps.count(next) && next == epoch() + 1) {
                changes += apply(OSDMap::Incremental(message.incremental_maps[next]));
            }
            for (auto &[id, followed] : fullness)
                followed.note(is_full(*newest, id));
        }
        if (changes) {
            copy.reset();
            for (auto &[id, placement] : placements)
                placement = std::make_shared<Placement>(frozen(), id, changes == 1 ? placement.get() : nullptr);
        }
        return epoch() != before;
    }

    std::unique_ptr<const PublishedMap> view() const
    {
        return std::make_unique<PublishedMap>(*newest, placements);
    }

  private:
    std::unique_ptr<OSDMap> newest = std::make_unique<OSDMap>();
    std::shared_ptr<const OSDMap> copy; // it places all as `newest` does, and reactors read it
    Placements placements;
    std::map<int64_t, ceph_fullness> fullness;

    // Never decodes into the old map, which shares its CRUSH map with the copies.
    void replace(ceph::bufferlist &encoded)
    {
        newest = std::make_unique<OSDMap>();
        newest->decode(encoded);
    }

    bool apply(OSDMap::Incremental &&change)
    {
        if (change.fullmap.length())
            replace(change.fullmap);
        else
            newest->apply_incremental(change);
        return may_change_placement(change);
    }

    const std::shared_ptr<const OSDMap> &frozen()
    {
        if (!copy) {
            auto made = std::make_shared<OSDMap>();

            made->deepish_copy_from(*newest);
            copy = made;
        }
        return copy;
    }
};
