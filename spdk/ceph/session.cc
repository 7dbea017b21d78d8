// The only code that sees Ceph's internal headers. It is one file because those take long to compile.
#include "session.h"

#include <boost/asio/post.hpp>
#include <boost/asio/use_future.hpp>

#include "common/async/context_pool.h"
#include "common/version.h"
#include "include/ceph_hash.h"
#include "include/str_list.h"
#include "messages/MOSDMap.h"
#include "mon/MonClient.h"
#include "msg/Messenger.h"
#include "osd/OSDMap.h"

namespace
{

constexpr double AUTHENTICATION_TIMEOUT_SEC = 30;

ceph_address export_address(const entity_addr_t &from)
{
    ceph_address to{};

    if (from.get_family() == AF_INET || from.get_family() == AF_INET6) {
        to.type = from.get_type();
        to.nonce = from.get_nonce();
        memcpy(&to.socket, from.get_sockaddr(), from.get_sockaddr_len());
    }
    return to;
}

ceph::bufferlist to_bufferlist(const void *bytes, uint32_t length)
{
    ceph::bufferlist list;

    list.append(static_cast<const char *>(bytes), length);
    return list;
}

const char *pool_obstacle(const pg_pool_t *pool)
{
    if (!pool)
        return "the pool does not exist";
    if (!pool->is_replicated())
        return "the data pool is erasure-coded";
    if (pool->is_tier() || pool->has_tiers())
        return "the pool has a cache tier";
    return pool->has_flag(pg_pool_t::FLAG_EIO) ? "the pool has the eio flag" : nullptr;
}

bool is_full(const OSDMap &map, int64_t id)
{
    const pg_pool_t *pool = map.get_pg_pool(id);

    return pool && (map.test_flag(CEPH_OSDMAP_FULL) || pool->has_flag(pg_pool_t::FLAG_FULL));
}

// One pool's PG-to-primary table.
struct Placement {
    ceph_pool pool{};
    std::vector<ceph_pg_route> pgs;
    // A change in any of these can make OSDs drop requests that are on their way.
    std::tuple<unsigned, unsigned, epoch_t, bool, bool, bool> resend_causes;

    // `before` is the table of the epoch just before, if we saw that epoch.
    Placement(const OSDMap &map, int64_t id, const Placement *before)
    {
        const pg_pool_t *info = map.get_pg_pool(id);

        pool.id = id;
        pool.obstacle = pool_obstacle(info);
        // A write that was sent before the pool got a cache tier must still be seen through, so that keeps its table.
        if (!info || !info->is_replicated() || info->has_flag(pg_pool_t::FLAG_EIO))
            return;
        pool.refused_before = info->get_last_force_op_resend();
        pool.reads_paused = map.test_flag(CEPH_OSDMAP_PAUSERD);
        pool.writes_paused = map.test_flag(CEPH_OSDMAP_PAUSEWR);
        pool.full = is_full(map, id);
        pool.hash_type = info->object_hash;
        pool.pg_count = info->get_pg_num();
        pool.pg_mask = info->get_pg_num_mask();
        resend_causes = {pool.pg_count,     info->get_pg_num_pending(), info->get_last_force_op_resend(),
                         pool.reads_paused, pool.writes_paused,         pool.full};
        if (before && before->resend_causes != resend_causes)
            before = nullptr;
        pgs.resize(pool.pg_count);
        for (uint32_t seed = 0; seed < pool.pg_count; seed++) {
            int primary;

            map.pg_to_acting_osds(pg_t(seed, id), nullptr, &primary);
            bool settled = before && before->pgs[seed].primary == primary;
            pgs[seed] = {primary, settled ? before->pgs[seed].since : map.get_epoch()};
        }
        pool.pgs = pgs.data();
    }
};

using Placements = std::map<int64_t, std::shared_ptr<const Placement>>;

struct PublishedMap : ceph_map {
    mutable std::atomic<unsigned> references{1};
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

} // namespace

struct ceph_fullness {
    std::atomic<uint32_t> changes{0};

    void note(bool full)
    {
        if (full != (changes % 2 == 1))
            changes++;
    }
};

// Debian builds Messenger with a test hook among its later fields, so none of those is touched here.
struct ceph_session final : Dispatcher {
    using Dispatcher::cct;
    ceph::async::io_context_pool callbacks;
    MonClient monitors;
    std::unique_ptr<Messenger> messenger;
    uint64_t global_id = 0;

    std::mutex lock; // held while tables are computed, so reactors never take it
    std::condition_variable map_changed;
    std::unique_ptr<OSDMap> osdmap = std::make_unique<OSDMap>();
    Placements placements;
    std::map<int64_t, ceph_fullness> fullness;

    alignas(64) std::atomic<const PublishedMap *> published{nullptr};
    std::mutex publish_lock;

    explicit ceph_session(CephContext *context) : Dispatcher(context->get()), monitors(context, callbacks)
    {
    }

    int connect()
    {
        int rc = monitors.build_initial_monmap();

        if (rc < 0)
            return rc;
        messenger.reset(Messenger::create_client_messenger(cct, "direct"));
        if (!messenger)
            return -ENOMEM;
        callbacks.start(1);
        messenger->set_default_policy(Messenger::Policy::lossy_client(0));
        monitors.set_messenger(messenger.get());
        messenger->add_dispatcher_tail(this);
        messenger->start();
        monitors.set_want_keys(CEPH_ENTITY_TYPE_MON | CEPH_ENTITY_TYPE_OSD);
        if ((rc = monitors.init()) < 0 || (rc = monitors.authenticate(AUTHENTICATION_TIMEOUT_SEC)) < 0) {
            monitors.shutdown();
            messenger->shutdown();
            messenger->wait();
            callbacks.stop();
            return rc;
        }
        global_id = monitors.get_global_id();
        messenger->set_myname(entity_name_t::CLIENT(global_id));
        monitors.sub_want("osdmap", 0, 0);
        monitors.renew_subs();
        return 0;
    }

    void publish()
    {
        const PublishedMap *map = new PublishedMap(*osdmap, placements);
        {
            std::lock_guard guard(publish_lock);
            map = published.exchange(map);
        }
        ceph_map_release(map);
        map_changed.notify_all();
    }

    void apply(MOSDMap &message)
    {
        for (epoch_t epoch = std::max(osdmap->get_epoch() + 1, message.get_first()); epoch <= message.get_last();
             epoch++) {
            if (message.maps.count(epoch)) {
                osdmap = std::make_unique<OSDMap>();
                osdmap->decode(message.maps[epoch]);
            } else if (message.incremental_maps.count(epoch) && epoch == osdmap->get_epoch() + 1) {
                osdmap->apply_incremental(OSDMap::Incremental(message.incremental_maps[epoch]));
            }
            for (auto &[id, followed] : fullness)
                followed.note(is_full(*osdmap, id));
        }
    }

    void handle_map(MOSDMap &message)
    {
        std::lock_guard guard(lock);
        epoch_t before = osdmap->get_epoch();

        if (message.fsid != monitors.get_fsid())
            return;
        apply(message);
        if (osdmap->get_epoch() != before) {
            bool consecutive = osdmap->get_epoch() == before + 1;

            for (auto &[id, table] : placements)
                table = std::make_shared<Placement>(*osdmap, id, consecutive ? table.get() : nullptr);
            publish();
        }
        monitors.sub_got("osdmap", osdmap->get_epoch());
        // After a gap, or a message that the monitor cut short, ask for the rest.
        if (osdmap->get_epoch() < std::max(message.get_last(), message.newest_map)) {
            monitors.sub_unwant("osdmap");
            monitors.sub_want("osdmap", osdmap->get_epoch() + 1, 0);
            monitors.renew_subs();
        }
    }

    bool ms_dispatch(Message *message) override
    {
        if (message->get_type() != CEPH_MSG_OSD_MAP)
            return false;
        handle_map(*static_cast<MOSDMap *>(message));
        message->put();
        return true;
    }

    bool ms_handle_reset(Connection *) override
    {
        return false;
    }

    void ms_handle_remote_reset(Connection *) override
    {
    }

    bool ms_handle_refused(Connection *) override
    {
        return false;
    }
};

struct ceph_authorizer {
    CephContext *cct;
    std::unique_ptr<AuthAuthorizer> inner;
};

// Classes are laid out by our copy of the headers, which only the same release is sure to agree with.
static bool library_matches_headers()
{
    return strcmp(ceph_version_to_str(), CEPH_HEADERS_VERSION) == 0;
}

static const char *messenger_obstacle(CephContext *cct)
{
    if (!library_matches_headers())
        return "the target was built for the Ceph " CEPH_HEADERS_VERSION " client libraries";
    auto type = cct->_conf.get_val<std::string>("ms_public_type");
    if ((type.empty() ? cct->_conf.get_val<std::string>("ms_type") : type) != "async+posix")
        return "Ceph's messenger does not use TCP (ms_type)";
    if (!cct->_conf.get_val<bool>("ms_crc_data"))
        return "ms_crc_data is off";
    return nullptr;
}

static std::mutex g_sessions_lock;
static auto &g_sessions = *new std::map<std::string, ceph_session *>; // their threads outlive main()

ceph_session *ceph_session_find(void *cct, const char *fsid)
{
    if (!library_matches_headers())
        return nullptr;
    std::lock_guard guard(g_sessions_lock);
    auto found = g_sessions.find(fsid + static_cast<CephContext *>(cct)->_conf->name.to_str());
    return found == g_sessions.end() ? nullptr : found->second;
}

ceph_session *ceph_session_open(void *context, const char *fsid, const char **obstacle)
{
    static std::mutex opening;
    auto *cct = static_cast<CephContext *>(context);

    if ((*obstacle = messenger_obstacle(cct)))
        return nullptr;
    std::lock_guard one_at_a_time(opening);
    if (ceph_session *session = ceph_session_find(cct, fsid))
        return session;
    auto session = std::make_unique<ceph_session>(cct);
    if (session->connect() < 0) {
        session.reset();
        cct->put();
        *obstacle = "the direct path could not log in to the monitors";
        return nullptr;
    }
    std::lock_guard guard(g_sessions_lock);
    return g_sessions[fsid + cct->_conf->name.to_str()] = session.release();
}

int ceph_session_await_latest_map(ceph_session *session)
{
    for (;;) {
        try {
            version_t latest = std::get<0>(session->monitors.get_version("osdmap", boost::asio::use_future).get());
            std::unique_lock guard(session->lock);

            session->map_changed.wait(guard, [&] { return session->osdmap->get_epoch() >= latest; });
            return 0;
        } catch (const boost::system::system_error &error) {
            if (error.code() != monc_errc::session_reset)
                return -EIO;
        }
    }
}

int ceph_session_follow_pool(ceph_session *session, int64_t pool)
{
    std::unique_lock guard(session->lock);

    if (session->placements.count(pool))
        return 0;
    guard.unlock();
    if (int rc = ceph_session_await_latest_map(session); rc < 0)
        return rc;
    guard.lock();
    if (!session->placements.count(pool)) {
        session->placements[pool] = std::make_shared<Placement>(*session->osdmap, pool, nullptr);
        session->publish();
    }
    return 0;
}

const ceph_fullness *ceph_session_follow_fullness(ceph_session *session, int64_t pool)
{
    std::unique_lock guard(session->lock);

    session->map_changed.wait(guard, [&] { return session->osdmap->get_epoch() > 0; });
    ceph_fullness &followed = session->fullness[pool];
    followed.note(is_full(*session->osdmap, pool));
    return &followed;
}

uint32_t ceph_fullness_changes(const ceph_fullness *fullness)
{
    return fullness ? fullness->changes.load() : 0;
}

void ceph_session_take_maps(ceph_session *session, void *front, uint32_t length, uint16_t version)
{
    ceph::bufferlist payload;

    payload.append(ceph::buffer::claim_malloc(length, static_cast<char *>(front)));
    boost::asio::post(session->callbacks.get_executor(), [session, version, payload]() mutable {
        auto message = ceph::make_message<MOSDMap>();

        message->get_header().version = version;
        message->set_payload(payload);
        try {
            message->decode_payload();
        } catch (const ceph::buffer::error &) {
            return; // The monitors send the same maps.
        }
        session->handle_map(*message);
    });
}

uint64_t ceph_session_global_id(const ceph_session *session)
{
    return session->global_id;
}

uint64_t ceph_supported_features(void)
{
    return CEPH_FEATURES_SUPPORTED_DEFAULT;
}

bool ceph_parse_address(const char *text, ceph_address *address)
{
    entity_addr_t parsed;

    if (!parsed.parse(text, nullptr, entity_addr_t::TYPE_ANY))
        return false;
    *address = export_address(parsed);
    return address->type != 0;
}

bool ceph_map_refresh(ceph_session *session, const ceph_map **map)
{
    const ceph_map *old = *map;

    if (session->published.load(std::memory_order_acquire) == old)
        return false;
    {
        std::lock_guard guard(session->publish_lock);
        const PublishedMap *newest = session->published;

        newest->references++;
        *map = newest;
    }
    ceph_map_release(old);
    return true;
}

void ceph_map_release(const ceph_map *map)
{
    auto *published = static_cast<const PublishedMap *>(map);

    if (published && --published->references == 0)
        delete published;
}

uint32_t ceph_locate(const ceph_pool *pool, const char *key, size_t length, uint32_t *hash)
{
    *hash = ceph_str_hash(pool->hash_type, key, length);
    return ceph_stable_mod(*hash, pool->pg_count, pool->pg_mask);
}

ceph_authorizer *ceph_authorizer_create(ceph_session *session)
{
    std::unique_ptr<AuthAuthorizer> inner(session->monitors.build_authorizer(CEPH_ENTITY_TYPE_OSD));

    return inner ? new ceph_authorizer{session->cct, std::move(inner)} : nullptr;
}

void ceph_authorizer_destroy(ceph_authorizer *authorizer)
{
    delete authorizer;
}

uint32_t ceph_authorizer_method(const ceph_authorizer *authorizer)
{
    return authorizer->inner->protocol;
}

uint32_t ceph_authorizer_modes(const ceph_authorizer *authorizer, uint32_t modes[CEPH_MODE_COUNT])
{
    uint32_t count = 0;

    for (const std::string &name : get_str_list(authorizer->cct->_conf.get_val<std::string>("ms_client_mode"))) {
        if (count < CEPH_MODE_COUNT && name == "crc")
            modes[count++] = CEPH_MODE_CRC;
        // Without cephx there is no secret to encrypt with.
        if (count < CEPH_MODE_COUNT && name == "secure" && authorizer->inner->protocol != CEPH_AUTH_NONE)
            modes[count++] = CEPH_MODE_SECURE;
    }
    return count;
}

const void *ceph_authorizer_payload(ceph_authorizer *authorizer, uint32_t *length)
{
    *length = authorizer->inner->bl.length();
    return authorizer->inner->bl.c_str();
}

bool ceph_authorizer_answer_challenge(ceph_authorizer *authorizer, const void *challenge, uint32_t length)
try {
    return authorizer->inner->add_challenge(authorizer->cct, to_bufferlist(challenge, length));
} catch (const std::exception &) {
    return false;
}

bool ceph_authorizer_verify_reply(ceph_authorizer *authorizer, const void *reply, uint32_t length,
                                  uint8_t secret[CEPH_SECRET_BYTES])
try {
    ceph::bufferlist list = to_bufferlist(reply, length);
    auto position = list.cbegin();
    std::string found;
    bool valid = authorizer->inner->verify_reply(position, &found) && (!secret || found.size() >= CEPH_SECRET_BYTES);

    if (valid && secret)
        memcpy(secret, found.data(), CEPH_SECRET_BYTES);
    explicit_bzero(found.data(), found.size());
    return valid;
} catch (const std::exception &) {
    return false;
}

void ceph_authorizer_sign(ceph_authorizer *authorizer, const void *bytes, uint32_t length,
                          uint8_t signature[CEPH_SIGNATURE_BYTES])
{
    const CryptoKey &key = authorizer->inner->session_key;
    sha256_digest_t digest;

    if (!key.empty())
        digest = key.hmac_sha256(authorizer->cct, to_bufferlist(bytes, length));
    memcpy(signature, digest.v, CEPH_SIGNATURE_BYTES);
}
