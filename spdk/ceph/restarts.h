// A part of session.cc, which lets another client's flatten, resize or the like finish after the lock has moved.
//
// The holder of an image's lock runs such operations. If it lets go, it cancels them, and their clients ask the next
// holder with the same ID. librbd remembers what became of each ID for as long as it is asked. So if the lock comes
// back, it answers "ask again" without end.
#pragma once

#include "flatten.h"
#include "librbd/ImageCtx.h"
#include "librbd/ImageWatcher.h"
#include "operations.h"

void ceph_forget_cancelled_operations(void *handle)
{
    auto *watcher = library_matches_headers() ? static_cast<librbd::ImageCtx *>(handle)->image_watcher : nullptr;

    if (!watcher)
        return;
    std::unique_lock guard(watcher->m_async_request_lock);
    std::erase_if(watcher->m_async_complete_expiration, [watcher](const auto &expiry) {
        auto outcome = watcher->m_async_complete.find(expiry.second);
        bool was_cancelled = outcome != watcher->m_async_complete.end() && outcome->second == -ERESTART;

        if (was_cancelled)
            watcher->m_async_complete.erase(outcome);
        return was_cancelled;
    });
}
