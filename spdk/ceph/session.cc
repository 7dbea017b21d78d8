// With its parts, all that the target takes from Ceph's internal headers. It is one unit because those compile slowly.
#include "maps.h" // first, for its pragma

#include "ancestors.h"
#include "flatten.h"
#include "restarts.h"
#include "stalls.h"

#include <boost/asio/post.hpp>
#include <boost/asio/use_future.hpp>

#include "common/async/context_pool.h"
#include "common/version.h"
#include "include/ceph_hash.h"
#include "include/str_list.h"
#include "mon/MonClient.h"
#include "msg/Messenger.h"

namespace
{

constexpr double AUTHENTICATION_TIMEOUT_SEC = 30;

ceph::bufferlist to_bufferlist(const void *bytes, uint32_t length)
{
    ceph::bufferlist list;

    list.append(static_cast<const char *>(bytes), length);
    return list;
}

} // namespace

// Debian builds Messenger with a test hook among its later fields, so none of those is touched here.
struct ceph_session final : Dispatcher {
    using Dispatcher::cct;
    ceph::async::io_context_pool callbacks;
    MonClient monitors;
    std::unique_ptr<Messenger> messenger;
    uint64_t global_id = 0;

    std::mutex lock; // held while a map is decoded, so reactors never take it
    std::condition_variable map_changed;
    Maps maps;
    std::list<std::unique_ptr<const PublishedMap>> views; // the newest first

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
        views.push_front(maps.view());
        {
            std::lock_guard guard(publish_lock);
            published = views.front().get();
        }
        map_changed.notify_all();
        // Here, since a large map takes too long to free on a reactor.
        views.remove_if([&](const auto &view) { return view.get() != published && view->readers == 0; });
    }

    void handle_map(MOSDMap &message)
    {
        std::lock_guard guard(lock);

        if (message.fsid != monitors.get_fsid())
            return;
        if (maps.take(message))
            publish();
        monitors.sub_got("osdmap", maps.epoch());
        // After a gap, or a message that the monitor cut short, ask for the rest.
        if (maps.epoch() < std::max(message.get_last(), message.newest_map)) {
            monitors.sub_unwant("osdmap");
            monitors.sub_want("osdmap", maps.epoch() + 1, 0);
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

            session->map_changed.wait(guard, [&] { return session->maps.epoch() >= latest; });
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

    if (session->maps.follows(pool))
        return 0;
    guard.unlock();
    if (int rc = ceph_session_await_latest_map(session); rc < 0)
        return rc;
    guard.lock();
    if (!session->maps.follows(pool)) {
        session->maps.follow(pool);
        session->publish();
    }
    return 0;
}

const ceph_fullness *ceph_session_follow_fullness(ceph_session *session, int64_t pool)
{
    std::unique_lock guard(session->lock);

    session->map_changed.wait(guard, [&] { return session->maps.epoch() > 0; });
    return &session->maps.follow_fullness(pool);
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

void ceph_watch_for_stalls(void *rados, void (*restarted)(uint32_t osd))
{
    if (library_matches_headers())
        StallWatch(static_cast<librados::RadosClient *>(rados)->objecter, restarted).look_later();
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

        newest->readers++;
        *map = newest;
    }
    ceph_map_release(old);
    return true;
}

void ceph_map_release(const ceph_map *map)
{
    if (map)
        static_cast<const PublishedMap *>(map)->readers--;
}

ceph_pg_route ceph_route_pg(const ceph_pool *pool, uint32_t pg)
{
    return pool->pgs->route(pool->id, pg);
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
