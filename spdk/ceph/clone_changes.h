// A part of session.cc, for ancestors.h: a layer that each change to a clone's objects passes, below librbd's journal.
#pragma once

#include "librbd/ImageCtx.h"
#include "librbd/Journal.h"
#include "librbd/io/ObjectDispatchInterface.h"

namespace ancestors
{

using librbd::ImageCtx;
using librbd::IOContext;
using namespace librbd::io;

// The image's stack of dispatchers owns it.
struct ChangeLayer : ObjectDispatchInterface {
    using Trace = const ZTracer::Trace &;

    ImageCtx &image;
    // librbd could not open the parent anew, and would create objects without its data.
    std::atomic<bool> is_parent_lost = false;

    explicit ChangeLayer(ImageCtx &image) : image(image)
    {
    }

    ObjectDispatchLayer get_dispatch_layer() const override
    {
        return OBJECT_DISPATCH_LAYER_PARENT_CACHE; // librbd uses it only in parents
    }

    int prepare_copyup(uint64_t, SnapshotSparseBufferlist *) override
    {
        return is_parent_lost ? -ESTALE : 0;
    }

    bool write(uint64_t, uint64_t, bufferlist &&, IOContext, int, int, std::optional<uint64_t>, Trace, int *,
               uint64_t *event, DispatchResult *result, Context **on_finish, Context *on_dispatched) override
    {
        return see_change(*event, result, on_finish, on_dispatched);
    }

    bool discard(uint64_t, uint64_t, uint64_t, IOContext, int, Trace, int *, uint64_t *event, DispatchResult *result,
                 Context **on_finish, Context *on_dispatched) override
    {
        return see_change(*event, result, on_finish, on_dispatched);
    }

    bool write_same(uint64_t, uint64_t, uint64_t, LightweightBufferExtents &&, bufferlist &&, IOContext, int, Trace,
                    int *, uint64_t *event, DispatchResult *result, Context **on_finish,
                    Context *on_dispatched) override
    {
        return see_change(*event, result, on_finish, on_dispatched);
    }

    bool compare_and_write(uint64_t, uint64_t, bufferlist &&, bufferlist &&, IOContext, int, Trace, uint64_t *, int *,
                           uint64_t *event, DispatchResult *result, Context **on_finish,
                           Context *on_dispatched) override
    {
        return see_change(*event, result, on_finish, on_dispatched);
    }

    bool read(uint64_t, ReadExtents *, IOContext, int, int, Trace, uint64_t *, int *, DispatchResult *, Context **,
              Context *) override
    {
        return false;
    }

    bool list_snaps(uint64_t, Extents &&, SnapIds &&, int, Trace, SnapshotDelta *, int *, DispatchResult *, Context **,
                    Context *) override
    {
        return false;
    }

    bool flush(FlushSource, Trace, uint64_t *, DispatchResult *, Context **, Context *) override
    {
        return false;
    }

    bool invalidate_cache(Context *) override
    {
        return false;
    }

    bool reset_existence_cache(Context *) override
    {
        return false;
    }

    void extent_overwritten(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t) override
    {
    }

  private:
    // Ends the change, or hands it on. `event` is 0 without a journal.
    bool see_change(uint64_t event, DispatchResult *result, Context **on_finish, Context *on_dispatched)
    {
        if (event) {
            *on_finish = new LambdaContext([this, event, next = *on_finish](int rc) {
                if (rc == -ESTALE)
                    excuse(event);
                next->complete(rc);
            });
        }
        // Until the next layer has found out whether to copy up.
        std::shared_lock keeps_parent(image.image_lock);
        if (is_parent_lost) {
            keeps_parent.unlock();
            on_dispatched->complete(-ESTALE);
        } else {
            *result = DISPATCH_RESULT_CONTINUE;
            on_dispatched->complete(0);
        }
        return true;
    }

    // The journal would keep a failed event and all later ones for the lock's next owner to replay, however many there
    // are by then. A compare-and-write or the removal of a snapshot does something else the second time. Our change
    // will be sent again as an event of its own, so this one may count as done, as a miscompare does.
    void excuse(uint64_t event)
    {
        std::shared_lock keeps_journal(image.image_lock);

        if (!image.journal)
            return;
        std::lock_guard guard(image.journal->m_event_lock);
        if (auto found = image.journal->m_events.find(event); found != image.journal->m_events.end())
            found->second.filter_ret_val = -ESTALE;
    }
};

} // namespace ancestors
