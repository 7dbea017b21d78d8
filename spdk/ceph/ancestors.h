// A part of session.cc, which checks and corrects what librbd remembers of a clone's ancestors. It changes memory
// alone.
#pragma once

#include <thread>

#include "clone_changes.h"
#include "flatten.h"
#include "librbd/ImageCtx.h"
#include "librbd/ImageState.h"
#include "librbd/io/AioCompletion.h"
#include "librbd/io/ImageDispatchInterface.h"
#include "librbd/io/ImageDispatcherInterface.h"
#include "librbd/io/ObjectDispatcherInterface.h"
#include "lines.h"
#include "source_keys.h"

#define SET_WRITE_CONTEXT "_ZN8librados7v14_2_05IoCtx30selfmanaged_snap_set_write_ctxEmRSt6vectorImSaImEE"

namespace ancestors
{

static generation generation_of(ImageCtx &image)
{
    generation found{image.md_ctx.get_id(), "", "", image.snap_id};

    image.md_ctx.get_namespace().copy(found.namespace_name, GENERATION_NAME_BYTES - 1);
    image.id.copy(found.id, GENERATION_NAME_BYTES - 1);
    return found;
}

// Under the image's lock. librbd never refreshes an ancestor, so these hold for as long as the parent is open.
static std::vector<ceph_link> links_of(ImageCtx &image, bool lacks_keys)
{
    std::vector<ceph_link> links;

    for (ImageCtx *child = &image; child->parent; child = child->parent) {
        links.push_back(
            {generation_of(*child), generation_of(*child->parent), !child->migration_info.empty(), lacks_keys});
        if (child->parent_rados)
            break; // the rest is in another cluster
    }
    return links;
}

// No later request goes on before a refresh has succeeded.
static void require_refresh(ImageCtx &image)
{
    std::lock_guard guard(image.state->m_lock);

    image.state->m_refresh_seq++;
}

struct Line;

// A read of the parent, with the callback that we have taken the place of.
struct Read {
    std::shared_ptr<Line> line;
    size_t depth; // how many links it may have followed
    AioCompletion *completion;
    librbd::callback_t callback;
    void *argument;
};

// It outlives the parent while it has reads, and those keep the image open.
struct Line : std::enable_shared_from_this<Line> {
    ImageCtx &image;
    ImageCtx *const parent;
    const ceph_line_keeper keeper;
    const std::vector<ceph_link> links;
    std::atomic<size_t> depth; // the links that have not been cut off
    bool is_replaced = false;  // under the image's lock; the parent may have been freed

    std::mutex lock;
    std::vector<std::unique_ptr<Read>> waiting;
    bool is_looking = false;

    Line(ImageCtx &image, const ceph_line_keeper &keeper, bool lacks_keys)
        : image(image), parent(image.parent), keeper(keeper), links(links_of(image, lacks_keys)), depth(links.size())
    {
    }

    bool needs_check(size_t count) const
    {
        return count > 1 || links[0].lacks_keys;
    }

    int check(size_t count)
    {
        for (size_t index = 0; index < count; index++) {
            int verdict = keeper.judge(keeper.context, &links[index]);

            if (verdict < 0)
                return verdict;
            if (verdict != CEPH_LINK_HOLDS) {
                mend(index, verdict);
                return -ESTALE;
            }
        }
        return 0;
    }

    void hold(AioCompletion *completion)
    {
        if (size_t count = depth; needs_check(count)) {
            auto *read =
                new Read{shared_from_this(), count, completion, completion->complete_cb, completion->complete_arg};

            completion->set_complete_cb(read, read_done);
        }
    }

  private:
    void mend(size_t index, int verdict)
    {
        std::unique_lock keeps_parent(image.image_lock);

        if (is_replaced)
            return;
        if (verdict == CEPH_LINK_REOPEN)
            reopen();
        else if (index == 0)
            image.parent_md.overlap = 0; // until the next refresh, so the link stays on the list
        else
            cut_ancestor(index);
        keeper.mended(keeper.context);
        if (verdict == CEPH_LINK_CUT && index > 0)
            depth = std::min<size_t>(depth, index);
    }

    // A refresh replaces a parent whose ID is not the header's.
    void reopen()
    {
        parent->id.clear();
        require_refresh(image);
    }

    void cut_ancestor(size_t index)
    {
        ImageCtx *child = &image;

        while (index--)
            child = child->parent;
        std::unique_lock guard(child->image_lock);
        child->parent_md.overlap = 0;
        if (auto snapshot = child->snap_info.find(child->snap_id); snapshot != child->snap_info.end()) {
            snapshot->second.parent.overlap = 0;
            snapshot->second.flags |= RBD_FLAG_OBJECT_MAP_INVALID; // it lacks the objects that the flatten has made
        }
    }

    // librados may hold its locks here, so the look has a thread of its own.
    static void read_done(void *, void *argument)
    {
        std::unique_ptr<Read> read(static_cast<Read *>(argument));
        std::shared_ptr<Line> line = read->line;
        std::unique_lock guard(line->lock);

        try {
            if (!line->is_looking)
                std::thread(&Line::look, line).detach();
        } catch (const std::system_error &) {
            guard.unlock();
            return release(*read, -ENOMEM);
        }
        line->is_looking = true;
        line->waiting.push_back(std::move(read));
    }

    // One look serves all the reads that ended before it began.
    void look()
    {
        pthread_setname_np(pthread_self(), "ceph-line");
        for (auto reads = take_waiting(); !reads.empty(); reads = take_waiting()) {
            size_t deepest = 0;

            for (const auto &read : reads)
                deepest = std::max(deepest, read->depth);
            int rc = check(deepest);
            for (const auto &read : reads)
                release(*read, rc);
        }
    }

    std::vector<std::unique_ptr<Read>> take_waiting()
    {
        std::lock_guard guard(lock);

        is_looking = !waiting.empty();
        return std::exchange(waiting, {});
    }

    static void release(const Read &read, int rc)
    {
        if (rc < 0)
            read.completion->rval = rc;
        read.callback(read.completion->rbd_comp, read.argument);
    }
};

// A layer of a parent's stack of dispatchers, which owns it. It does not see the reads of an imported file, which has
// no ancestors and keeps its keys.
struct ParentLayer : ImageDispatchInterface {
    using Trace = const ZTracer::Trace &;
    using Flags = std::atomic<uint32_t> *;

    const std::shared_ptr<Line> line;

    explicit ParentLayer(std::shared_ptr<Line> line) : line(std::move(line))
    {
    }

    bool pass(AioCompletion *completion)
    {
        line->hold(completion);
        return false;
    }

    ImageDispatchLayer get_dispatch_layer() const override
    {
        return IMAGE_DISPATCH_LAYER_JOURNAL; // librbd leaves it vacant
    }

    bool read(AioCompletion *completion, Extents &&, ReadResult &&, librbd::IOContext, int, int, Trace, uint64_t, Flags,
              DispatchResult *, Context **, Context *) override
    {
        return pass(completion);
    }

    bool list_snaps(AioCompletion *completion, Extents &&, SnapIds &&, int, SnapshotDelta *, Trace, uint64_t, Flags,
                    DispatchResult *, Context **, Context *) override
    {
        return pass(completion);
    }

    bool write(AioCompletion *completion, Extents &&, bufferlist &&, int, Trace, uint64_t, Flags, DispatchResult *,
               Context **, Context *) override
    {
        return pass(completion);
    }

    bool discard(AioCompletion *completion, Extents &&, uint32_t, Trace, uint64_t, Flags, DispatchResult *, Context **,
                 Context *) override
    {
        return pass(completion);
    }

    bool write_same(AioCompletion *completion, Extents &&, bufferlist &&, int, Trace, uint64_t, Flags, DispatchResult *,
                    Context **, Context *) override
    {
        return pass(completion);
    }

    bool compare_and_write(AioCompletion *completion, Extents &&, bufferlist &&, bufferlist &&, uint64_t *, int, Trace,
                           uint64_t, Flags, DispatchResult *, Context **, Context *) override
    {
        return pass(completion);
    }

    bool flush(AioCompletion *, FlushSource, Trace, uint64_t, Flags, DispatchResult *, Context **, Context *) override
    {
        return false;
    }

    bool invalidate_cache(Context *) override
    {
        return false;
    }

    void shut_down(Context *on_finish) override
    {
        on_finish->complete(0);
    }
};

struct Clone;
static std::mutex g_lock;
static std::map<const librados::IoCtx *, Clone *> g_clones; // by the image's data_ctx

// The image's lock guards its fields.
struct Clone : ChangeLayer {
    const ceph_line_keeper keeper;
    std::shared_ptr<Line> line; // if it has a parent
    bool had_keys = false;      // a parent before this one
    std::optional<SourceKeys> source_keys;

    Clone(ImageCtx &image, const ceph_line_keeper &keeper) : ChangeLayer(image), keeper(keeper)
    {
    }

    // With the image locked exclusively since its parent was swapped: the new one is unused, the old one still open.
    void follow_parent()
    {
        if (line && line->parent != image.parent)
            leave_parent(*line->parent);
        if (!line && image.parent)
            guard_parent(*image.parent);
        bool inherits = (image.parent_md.spec.pool_id >= 0 && image.parent_md.overlap) || !image.migration_info.empty();
        if (inherits && !image.parent)
            wait_for_parent();
        else
            is_parent_lost = false;
    }

    void shut_down(Context *on_finish) override
    {
        std::unique_lock guard(g_lock);

        g_clones.erase(&image.data_ctx);
        guard.unlock();
        on_finish->complete(0);
    }

  private:
    bool is_whole_import(const ImageCtx &parent) const
    {
        return !image.migration_info.source_spec.empty() && !parent.parent;
    }

    void leave_parent(ImageCtx &parent)
    {
        had_keys |= parent.encryption_format != nullptr;
        if (parent.encryption_format && is_whole_import(parent) && !source_keys)
            source_keys.emplace(parent);
        line->is_replaced = true;
        line.reset();
    }

    void guard_parent(ImageCtx &parent)
    {
        if (source_keys && is_whole_import(parent))
            source_keys->give_to(parent);
        line = std::make_shared<Line>(image, keeper, had_keys && !parent.encryption_format);
        parent.io_image_dispatcher->register_dispatch(new ParentLayer(line));
    }

    // A refresh that cannot open the new parent drops the old one all the same, and librbd goes on without any.
    void wait_for_parent()
    {
        require_refresh(image);
        if (is_parent_lost.exchange(true))
            return;
        keeper.mended(keeper.context);
        // A flatten would find nothing left to copy.
        std::lock_guard guard(image.async_ops_lock);
        for (auto *operation : image.async_requests)
            operation->cancel();
    }
};

static Clone *find_clone(const librados::IoCtx *data_pool)
{
    std::lock_guard guard(g_lock);
    auto found = g_clones.find(data_pool);

    return found == g_clones.end() ? nullptr : found->second;
}

static std::shared_ptr<Line> line_of(ImageCtx &image)
{
    std::shared_lock keeps_parent(image.image_lock);
    Clone *clone = find_clone(&image.data_ctx);

    return clone ? clone->line : nullptr;
}

} // namespace ancestors

// librbd has no hook for a new parent, and requests that are under way use it at once. But a refresh calls this
// function of librados's right after the swap, with the image still locked, so we stand in for it. Its one other caller
// in librbd has the same lock.
__attribute__((visibility("default"))) int set_write_context(librados::IoCtx *, uint64_t,
                                                             std::vector<uint64_t> &) asm(SET_WRITE_CONTEXT);

int set_write_context(librados::IoCtx *pool, uint64_t sequence, std::vector<uint64_t> &snapshots)
{
    static const auto real_set = reinterpret_cast<decltype(&set_write_context)>(dlsym(RTLD_NEXT, SET_WRITE_CONTEXT));

    if (auto *clone = ancestors::find_clone(pool))
        clone->follow_parent();
    return real_set(pool, sequence, snapshots);
}

void ceph_guard_line(void *handle, const ceph_line_keeper *keeper)
{
    if (!library_matches_headers())
        return;
    auto &image = *static_cast<librbd::ImageCtx *>(handle);
    std::unique_lock keeps_parent(image.image_lock);

    if (!image.parent)
        return;
    auto *clone = new ancestors::Clone(image, *keeper);

    image.io_object_dispatcher->register_dispatch(clone);
    clone->follow_parent();
    std::lock_guard guard(ancestors::g_lock);
    ancestors::g_clones[&image.data_ctx] = clone;
}

int ceph_check_line(void *handle)
{
    auto line = library_matches_headers() ? ancestors::line_of(*static_cast<librbd::ImageCtx *>(handle)) : nullptr;

    return line && line->needs_check(line->depth) ? line->check(line->depth) : 0;
}
