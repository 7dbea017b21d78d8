// A part of session.cc, which gets librados past an OSD that drops its requests without a word.
//
// An OSD does that for good if it merges a PG away before a client has acknowledged a backoff for it: the backoff stays
// with the connection, and applies again when a split brings the PG back. librados only pings a slow OSD. A new
// connection starts with no backoffs, and librados sends everything again, as after any failure of a socket.
#pragma once

#include "librados/RadosClient.h"
#include "osdc/Objecter.h"

// It lives in the timer of the client's Objecter, which ends with the client.
class StallWatch
{
  public:
    StallWatch(Objecter *watched, void (*on_restart)(uint32_t osd)) : objecter(watched), restarted(on_restart)
    {
    }

    void look_later()
    {
        objecter->timer.add_event(std::chrono::seconds(PERIOD_SEC), [watch = *this]() mutable { watch.look(); });
    }

  private:
    static constexpr unsigned PERIOD_SEC = 5;
    // Starting afresh makes work for an OSD that is only slow, so the limit doubles each time.
    static constexpr unsigned FIRST_LIMIT_SEC = 30, LAST_LIMIT_SEC = 960;

    struct Wait {
        ceph_tid_t oldest = 0;
        unsigned seconds = 0, limit_sec = FIRST_LIMIT_SEC;
    };

    Objecter *objecter;
    void (*restarted)(uint32_t osd);
    std::map<int, Wait> waits; // by OSD

    // Or 0. A paused request has not been sent.
    static ceph_tid_t oldest_request(const Objecter::OSDSession &session)
    {
        auto found = std::ranges::find_if(session.ops, [](const auto &each) { return !each.second->target.paused; });

        return found == session.ops.end() ? 0 : found->first;
    }

    bool is_overdue(int osd, ceph_tid_t oldest)
    {
        Wait &wait = waits[osd];

        if (!oldest || oldest != wait.oldest) {
            wait = {oldest};
            return false;
        }
        wait.seconds += PERIOD_SEC;
        // Without a monitor our ticket may have run out, and then the old connection is the only one to be had.
        if (wait.seconds < wait.limit_sec || !objecter->monc->is_connected())
            return false;
        wait = {oldest, 0, std::min(2 * wait.limit_sec, LAST_LIMIT_SEC)};
        return true;
    }

    void look()
    {
        std::map<int, ConnectionRef> overdue;
        std::shared_lock all(objecter->rwlock);

        if (!objecter->initialized)
            return;
        for (auto [osd, session] : objecter->osd_sessions) {
            std::shared_lock one(session->lock);

            if (is_overdue(osd, oldest_request(*session)))
                overdue[osd] = session->con;
        }
        look_later();
        all.unlock();
        for (const auto &[osd, connection] : overdue) {
            if (objecter->ms_handle_reset(connection.get()))
                restarted(osd);
        }
    }
};
