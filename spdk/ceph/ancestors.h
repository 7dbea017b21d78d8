// A part of session.cc, which checks and corrects what librbd remembers of a clone's ancestors. It changes memory
// alone.
#pragma once

#include <thread>

#include "flatten.h"
#include "librbd/ImageCtx.h"
#include "librbd/ImageState.h"
#include "librbd/io/AioCompletion.h"
#include "librbd/io/ImageDispatchInterface.h"
#include "librbd/io/ImageDispatcherInterface.h"
#include "lines.h"

namespace ancestors
{

using librbd::ImageCtx;
using namespace librbd::io;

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
    std::atomic<bool> is_closed = false;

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

        if (is_closed || image.parent != parent)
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

    // The next request refreshes the image, and that replaces a parent whose ID is not the header's.
    void reopen()
    {
        parent->id.clear();
        std::lock_guard guard(image.state->m_lock);
        image.state->m_refresh_seq++;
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

// A layer of an image's stack of dispatchers, which owns it. It sees each request for data, and passes it on.
struct Layer : ImageDispatchInterface {
    using Trace = const ZTracer::Trace &;
    using Flags = std::atomic<uint32_t> *;

    virtual void see(AioCompletion *completion) = 0;

    bool pass(AioCompletion *completion)
    {
        see(completion);
        return false;
    }

    ImageDispatchLayer get_dispatch_layer() const override
    {
        return IMAGE_DISPATCH_LAYER_JOURNAL; // librbd leaves it vacant, and it comes after the refresh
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
};

struct ParentLayer : Layer {
    const std::shared_ptr<Line> line;

    explicit ParentLayer(std::shared_ptr<Line> line) : line(std::move(line))
    {
    }

    void see(AioCompletion *completion) override
    {
        line->hold(completion);
    }

    void shut_down(Context *on_finish) override
    {
        line->is_closed = true;
        on_finish->complete(0);
    }
};

struct CloneLayer;
static std::mutex g_lock;
static std::map<const ImageCtx *, CloneLayer *> g_clones;

// Gives each parent that a refresh opens its layer, before the requests that waited for that refresh go on.
struct CloneLayer : Layer {
    ImageCtx &image;
    const ceph_line_keeper keeper;
    std::mutex lock;
    std::shared_ptr<Line> line;
    bool had_keys = false;

    CloneLayer(ImageCtx &image, const ceph_line_keeper &keeper) : image(image), keeper(keeper)
    {
    }

    std::shared_ptr<Line> follow_parent()
    {
        std::shared_lock keeps_parent(image.image_lock);
        std::lock_guard guard(lock);

        if (!image.parent)
            return nullptr;
        bool has_keys = image.parent->encryption_format != nullptr;
        if (!line || line->is_closed || line->parent != image.parent) {
            line = std::make_shared<Line>(image, keeper, had_keys && !has_keys);
            image.parent->io_image_dispatcher->register_dispatch(new ParentLayer(line));
        }
        had_keys |= has_keys;
        return line;
    }

    void see(AioCompletion *) override
    {
        follow_parent();
    }

    void shut_down(Context *on_finish) override
    {
        std::unique_lock guard(g_lock);

        g_clones.erase(&image);
        guard.unlock();
        on_finish->complete(0);
    }
};

static CloneLayer *find_layer(void *handle)
{
    std::lock_guard guard(g_lock);
    auto found = g_clones.find(static_cast<ImageCtx *>(handle));

    return found == g_clones.end() ? nullptr : found->second;
}

static CloneLayer *add_layer_if_clone(ImageCtx &image, const ceph_line_keeper &keeper)
{
    if (std::shared_lock keeps_parent(image.image_lock); !image.parent)
        return nullptr;
    auto *layer = new CloneLayer(image, keeper);

    image.io_image_dispatcher->register_dispatch(layer);
    std::lock_guard guard(g_lock);
    return g_clones[&image] = layer;
}

} // namespace ancestors

void ceph_guard_line(void *handle, const ceph_line_keeper *keeper)
{
    auto *layer = ancestors::find_layer(handle);

    if (!layer && library_matches_headers())
        layer = ancestors::add_layer_if_clone(*static_cast<librbd::ImageCtx *>(handle), *keeper);
    if (layer)
        layer->follow_parent();
}

int ceph_check_line(void *handle)
{
    auto *layer = ancestors::find_layer(handle);
    auto line = layer ? layer->follow_parent() : nullptr;

    return line && line->needs_check(line->depth) ? line->check(line->depth) : 0;
}
