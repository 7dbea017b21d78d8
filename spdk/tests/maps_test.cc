// The published PG-to-primary tables against Ceph's own mapping, on a made-up cluster of 1,000 OSDs.
#include "maps.h"

#include <rados/librados.h>

#include <random>
#include <thread>

#include <setjmp.h>
extern "C" {
#include <cmocka.h>
}

namespace
{

constexpr int OSDS = 1000, OSDS_PER_HOST = 10;
constexpr int64_t LARGE_POOL = 1, SMALL_POOL = 2, CODED_POOL = 3, OPTIMIZED_POOL = 4;
constexpr int DATA_SHARDS = 4, SHARDS = 6;
constexpr uint32_t LARGE_PGS = 100000, SMALL_PGS = 256, UPMAPS = 10000;
constexpr uint64_t FEATURES = CEPH_FEATURES_SUPPORTED_DEFAULT | CEPH_FEATURE_RESERVED;

using Change = OSDMap::Incremental;
using View = std::unique_ptr<const PublishedMap>;

CephContext *g_cct;

entity_addr_t address(uint32_t nonce)
{
    entity_addr_t made;

    made.parse("v2:192.0.2.1:6800");
    made.set_nonce(nonce);
    return made;
}

ceph::bufferlist encode_crush(float first_weight)
{
    CrushWrapper crush;
    ceph::bufferlist encoded;
    int root;

    crush.create();
    crush.add_bucket(0, 0, CRUSH_HASH_DEFAULT, OSDMap::_build_crush_types(crush), 0, nullptr, nullptr, &root);
    crush.set_item_name(root, "default");
    for (int osd = 0; osd < OSDS; osd++) {
        crush.insert_item(g_cct, osd, osd ? 1 : first_weight, "osd." + std::to_string(osd),
                          {{"host", "host" + std::to_string(osd / OSDS_PER_HOST)}, {"root", "default"}});
    }
    crush.add_simple_rule("replicated", "default", "host", "", "firstn", pg_pool_t::TYPE_REPLICATED);
    crush.add_simple_rule("coded", "default", "host", "", "indep", pg_pool_t::TYPE_ERASURE);
    crush.finalize();
    crush.encode(encoded, FEATURES);
    return encoded;
}

// As the monitors do for allow_ec_optimizations: only the first shard and the parity shards can be the primary.
void optimize(pg_pool_t &pool)
{
    pool.set_flag(pg_pool_t::FLAG_EC_OPTIMIZATIONS);
    for (int shard = 1; shard < DATA_SHARDS; shard++)
        pool.nonprimary_shards.insert(shard_id_t(shard));
}

// The monitors' side: the true map, and the message with the epochs that are yet to be sent.
struct Cluster {
    std::unique_ptr<OSDMap> map = std::make_unique<OSDMap>();
    ceph::ref_t<MOSDMap> unsent = ceph::make_message<MOSDMap>();
    Maps maps;

    explicit Cluster(int64_t followed)
    {
        commit([](Change &change) {
            change.new_max_osd = OSDS;
            change.crush = encode_crush(1);
            for (int osd = 0; osd < OSDS; osd++) {
                change.new_up_client[osd] = entity_addrvec_t(address(osd));
                change.new_hb_back_up[osd] = change.new_hb_front_up[osd] = change.new_up_client[osd];
                change.new_weight[osd] = CEPH_OSD_IN;
                change.new_xinfo[osd].features = CEPH_FEATURES_ALL;
            }
            for (int64_t id : {LARGE_POOL, SMALL_POOL, CODED_POOL, OPTIMIZED_POOL}) {
                pg_pool_t &pool = change.new_pools[id];
                uint32_t pgs = id == LARGE_POOL ? LARGE_PGS : SMALL_PGS;
                bool coded = id >= CODED_POOL;

                pool.type = coded ? pg_pool_t::TYPE_ERASURE : pg_pool_t::TYPE_REPLICATED;
                pool.size = coded ? SHARDS : 3;
                pool.crush_rule = coded ? 1 : 0;
                if (id == OPTIMIZED_POOL)
                    optimize(pool);
                pool.object_hash = CEPH_STR_HASH_RJENKINS;
                pool.set_flag(pg_pool_t::FLAG_HASHPSPOOL);
                pool.set_pg_num(pgs);
                pool.set_pgp_num(pgs);
                change.new_pool_names[id] = std::to_string(id);
            }
        });
        commit([&](Change &change) {
            for (uint32_t pg = 0; pg < UPMAPS; pg++)
                change.new_pg_upmap_items[pg_t(pg, LARGE_POOL)] = {{primary(LARGE_POOL, pg), pg % OSDS}};
        });
        send_whole_map_instead();
        deliver();
        maps.follow(followed);
    }

    void commit(const std::function<void(Change &)> &edit)
    {
        Change change(map->get_epoch() + 1);

        change.modified = ceph_clock_now();
        change.encode_features = FEATURES;
        change.full_crc = change.epoch;
        edit(change);
        change.encode(unsent->incremental_maps[change.epoch], FEATURES);
        assert_int_equal(map->apply_incremental(change), 0);
    }

    void blocklist()
    {
        commit([](Change &change) { change.new_blocklist[address(change.epoch)] = ceph_clock_now(); });
    }

    void set_primary(int64_t pool, uint32_t pg, int osd)
    {
        commit([&](Change &change) { change.new_primary_temp[pg_t(pg, pool)] = osd; });
    }

    // `acting` is in the order of the shards.
    void set_acting(int64_t pool, uint32_t pg, const std::vector<int> &acting)
    {
        std::vector<int> stored = map->pgtemp_primaryfirst(*map->get_pg_pool(pool), acting);

        commit([&](Change &change) { change.new_pg_temp[pg_t(pg, pool)] = {stored.begin(), stored.end()}; });
    }

    void send_whole_map_instead()
    {
        unsent->incremental_maps.clear();
        map->encode(unsent->maps[map->get_epoch()], FEATURES);
    }

    // All that a takeover waits for.
    View deliver()
    {
        assert_true(maps.take(*std::exchange(unsent, ceph::make_message<MOSDMap>())));
        View view = maps.view();
        assert_int_equal(view->epoch, map->get_epoch());
        return view;
    }

    int primary(int64_t pool, uint32_t pg) const
    {
        std::vector<int> up, acting;
        int up_primary, acting_primary;

        map->pg_to_up_acting_osds(pg_t(pg, pool), &up, &up_primary, &acting, &acting_primary);
        return acting_primary;
    }
};

ceph_pg_route route(const View &view, uint32_t pg)
{
    return view->pools[0].pgs->route(view->pools[0].id, pg);
}

size_t mapped_pgs(const View &view)
{
    return std::ranges::count_if(*view->pools[0].pgs->entries, [](const auto &entry) { return entry != 0; });
}

double cpu_ms(const std::function<void()> &work)
{
    clock_t start = clock();

    work();
    return (clock() - start) * 1000.0 / CLOCKS_PER_SEC;
}

void no_epoch_waits_for_a_large_pool_to_be_mapped(void **)
{
    Cluster cluster(LARGE_POOL);
    View view = cluster.maps.view();
    std::vector<int> expected(LARGE_PGS);
    auto deliver = [&] { view = cluster.deliver(); };
    auto compare_all = [&] {
        for (uint32_t pg = 0; pg < LARGE_PGS; pg++)
            assert_int_equal(route(view, pg).primary, expected[pg]);
    };

    assert_int_equal(view->pool_count, 1);
    cluster.commit([](Change &change) { change.new_state[7] = CEPH_OSD_UP; });
    double change_ms = cpu_ms(deliver);
    assert_int_equal(mapped_pgs(view), 0);
    for (uint32_t pg = 0; pg < LARGE_PGS; pg++)
        expected[pg] = cluster.primary(LARGE_POOL, pg);
    double mapping_ms = cpu_ms(compare_all);

    cluster.blocklist();
    double blocklist_ms = cpu_ms(deliver);
    assert_int_equal(mapped_pgs(view), LARGE_PGS);
    double lookup_ms = cpu_ms(compare_all);
    print_message("CPU time: a blocklist %.2f ms, an OSD down %.2f ms, mapping all %u PGs %.0f ms, again %.2f ms\n",
                  blocklist_ms, change_ms, LARGE_PGS, mapping_ms, lookup_ms);
    assert_true(std::max(blocklist_ms, change_ms) < mapping_ms / 10);
}

void change_at_random(Cluster &cluster, std::mt19937 &random)
{
    uint32_t seed = random() % SMALL_PGS;
    pg_t pg(seed, SMALL_POOL);
    int osd = std::max(cluster.primary(SMALL_POOL, seed), 0), other = random() % OSDS;
    std::vector<int> acting;

    cluster.map->pg_to_acting_osds(pg, acting);
    const std::function<void(Change &)> edits[] = {
        [&](Change &change) { change.new_blocklist[address(change.epoch)] = ceph_clock_now(); },
        [&](Change &change) { change.new_up_thru[osd] = change.epoch; },
        [&](Change &change) { change.new_state[osd] = CEPH_OSD_UP; },
        [&](Change &change) { change.new_weight[osd] = CEPH_OSD_OUT; },
        [&](Change &change) { change.new_primary_affinity[osd] = 0; },
        [&](Change &change) { change.new_pg_temp[pg] = {other}; },
        [&](Change &change) { change.new_primary_temp[pg] = other; },
        [&](Change &change) { change.new_pg_upmap[pg] = {other}; },
        [&](Change &change) { change.new_pg_upmap_items[pg] = {{osd, other}}; },
        [&](Change &change) { change.new_pg_upmap_primary[pg] = acting.empty() ? other : acting.back(); },
        [&](Change &change) { change.crush = encode_crush(1 + random() % 100); },
        [&](Change &change) {
            change.get_new_pool(SMALL_POOL, cluster.map->get_pg_pool(SMALL_POOL))->set_pgp_num(seed + 1);
        },
    };
    cluster.commit([&](Change &change) {
        edits[1](change); // a harmless field must not hide the others
        edits[random() % std::size(edits)](change);
    });
}

void tables_agree_with_ceph_through_every_kind_of_change(void **)
{
    Cluster cluster(SMALL_POOL);
    std::mt19937 random(1);
    std::vector<int> primaries(SMALL_PGS, -1);
    std::vector<epoch_t> moved(SMALL_PGS);

    for (int round = 0; round < 150; round++) {
        View old = cluster.maps.view();
        std::vector<int> old_primaries = primaries;

        do {
            change_at_random(cluster, random);
            for (uint32_t pg = 0; pg < SMALL_PGS; pg++) {
                int primary = cluster.primary(SMALL_POOL, pg);

                if (std::exchange(primaries[pg], primary) != primary)
                    moved[pg] = cluster.map->get_epoch();
            }
        } while (random() % 4 == 0);
        if (random() % 10 == 0)
            cluster.send_whole_map_instead();
        View view = cluster.deliver();
        // Another reactor fills in the same table, and a third still uses the old one.
        std::jthread rival([&] {
            for (uint32_t pg = 0; pg < SMALL_PGS; pg += 3)
                route(view, pg);
        });
        for (uint32_t pg = 0; pg < SMALL_PGS; pg++) {
            if (round && random() % 2)
                assert_int_equal(route(old, pg).primary, old_primaries[pg]);
            if (random() % 4) {
                assert_int_equal(route(view, pg).primary, primaries[pg]);
                assert_in_range(route(view, pg).since, round ? moved[pg] : 1, view->epoch);
            }
        }
    }
}

void a_request_is_resent_only_if_its_pg_may_have_moved(void **)
{
    Cluster cluster(SMALL_POOL);
    View sent = cluster.maps.view();
    int home = route(sent, 0).primary;

    assert_int_equal(route(sent, 1).shard, CEPH_NO_SHARD);
    cluster.set_primary(SMALL_POOL, 0, (home + 1) % OSDS);
    cluster.blocklist();
    View view = cluster.deliver();
    assert_true(route(view, 0).since > sent->epoch);
    assert_true(route(view, 1).since <= sent->epoch);

    // It goes away and comes back: in one message, and in two of which no reactor sees the first.
    for (bool apart : {false, true}) {
        sent = std::move(view);
        home = route(sent, 1).primary;
        cluster.set_primary(SMALL_POOL, 1, (home + 1) % OSDS);
        if (apart)
            cluster.deliver();
        cluster.set_primary(SMALL_POOL, 1, -1);
        view = cluster.deliver();
        assert_int_equal(route(view, 1).primary, home);
        assert_true(route(view, 1).since > sent->epoch);
    }

    sent = std::move(view);
    cluster.commit([&](Change &change) {
        change.get_new_pool(SMALL_POOL, cluster.map->get_pg_pool(SMALL_POOL))->set_pg_num(2 * SMALL_PGS);
    });
    view = cluster.deliver();
    assert_true(route(view, 1).since > sent->epoch);
    assert_int_equal(route(view, SMALL_PGS).primary, cluster.primary(SMALL_POOL, SMALL_PGS));
}

void a_request_goes_to_the_primarys_shard_and_is_resent_only_if_that_changes(void **)
{
    constexpr int NONE = CRUSH_ITEM_NONE;
    struct Primary {
        int osd, shard;
        bool operator==(const Primary &) const = default;
    };
    const struct {
        std::vector<int> acting;
        Primary plain, optimized;
    } steps[] = {
        {{10, 11, 12, 13, 14, 15}, {10, 0}, {10, 0}},
        {{10, NONE, 12, 13, 14, 15}, {10, 0}, {10, 0}},
        {{NONE, 11, 12, 13, 14, 15}, {11, 1}, {14, 4}},
        {{NONE, 14, 12, 13, 14, 15}, {14, 1}, {14, 4}}, // one OSD has two shards
        {{NONE, NONE, 14, 13, NONE, 14}, {14, 2}, {14, 5}},
        {{14, 11, 14, 13, 15, 14}, {14, 0}, {14, 0}},
        {{NONE, NONE, NONE, NONE, NONE, 15}, {15, 5}, {15, 5}},
    };

    for (int64_t pool : {CODED_POOL, OPTIMIZED_POOL}) {
        Cluster cluster(pool);
        View view = cluster.maps.view();
        Primary last{route(view, 0).primary, route(view, 0).shard};

        assert_null(view->pools[0].obstacle);
        assert_true(last == (Primary{cluster.primary(pool, 0), 0}));
        for (const auto &step : steps) {
            Primary expected = pool == CODED_POOL ? step.plain : step.optimized;

            cluster.set_acting(pool, 0, step.acting);
            view = cluster.deliver();
            assert_int_equal(route(view, 0).primary, expected.osd);
            assert_int_equal(route(view, 0).shard, expected.shard);
            assert_int_equal(route(view, 0).since == view->epoch, std::exchange(last, expected) != expected);
        }
        cluster.set_primary(pool, 0, 99); // which has no shard
        assert_int_equal(route(cluster.deliver(), 0).primary, -1);
    }
}

void the_next_shard_takes_over_from_an_osd_that_is_down(void **)
{
    // Even one that is unfit, until it has asked for a pg_temp.
    for (int64_t pool : {CODED_POOL, OPTIMIZED_POOL}) {
        Cluster cluster(pool);

        cluster.commit([&](Change &change) { change.new_state[cluster.primary(pool, 0)] = CEPH_OSD_UP; });
        ceph_pg_route found = route(cluster.deliver(), 0);
        assert_int_equal(found.primary, cluster.primary(pool, 0));
        assert_int_equal(found.shard, 1);
    }
}

void a_whole_map_inside_an_incremental_leaves_older_tables_alone(void **)
{
    Cluster cluster(SMALL_POOL), twin(SMALL_POOL);
    View old = cluster.maps.view();

    twin.commit([](Change &change) { change.crush = encode_crush(1000); });
    std::vector<int> before;
    for (uint32_t pg = 0; pg < SMALL_PGS; pg++)
        before.push_back(cluster.primary(SMALL_POOL, pg));
    cluster.commit([&](Change &change) { twin.map->encode(change.fullmap, FEATURES); });
    View view = cluster.deliver();
    for (uint32_t pg = 0; pg < SMALL_PGS; pg++) {
        assert_int_equal(route(old, pg).primary, before[pg]);
        assert_int_equal(route(view, pg).primary, twin.primary(SMALL_POOL, pg));
    }
}

} // namespace

int main()
{
    const CMUnitTest tests[] = {
        cmocka_unit_test(no_epoch_waits_for_a_large_pool_to_be_mapped),
        cmocka_unit_test(tables_agree_with_ceph_through_every_kind_of_change),
        cmocka_unit_test(a_request_is_resent_only_if_its_pg_may_have_moved),
        cmocka_unit_test(a_request_goes_to_the_primarys_shard_and_is_resent_only_if_that_changes),
        cmocka_unit_test(the_next_shard_takes_over_from_an_osd_that_is_down),
        cmocka_unit_test(a_whole_map_inside_an_incremental_leaves_older_tables_alone),
    };
    rados_t unconnected;

    if (rados_create(&unconnected, nullptr) < 0)
        return 1;
    g_cct = static_cast<CephContext *>(rados_cct(unconnected));
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
