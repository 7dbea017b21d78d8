// A part of session.cc, which corrects what librbd remembers of a clone's ancestors. It changes memory alone.
#pragma once

#include "flatten.h"
#include "librbd/ImageCtx.h"
#include "lines.h"

// Visits the snapshots in the line that have a parent. In a migration, the source takes the parent's place.
static void visit_inheriting_ancestors(void *handle, auto visit)
{
    if (!library_matches_headers())
        return;
    auto *image = static_cast<librbd::ImageCtx *>(handle);
    std::shared_lock keeps_parent(image->image_lock);

    for (auto *ancestor = image->parent; ancestor && ancestor->parent; ancestor = ancestor->parent) {
        std::unique_lock guard(ancestor->image_lock);
        auto snapshot = ancestor->snap_info.find(ancestor->snap_id);

        if (snapshot != ancestor->snap_info.end() && ancestor->migration_info.empty() &&
            snapshot->second.parent.overlap)
            visit(*ancestor, snapshot->second);
    }
}

void ceph_distrust_ancestors_maps(void *handle)
{
    visit_inheriting_ancestors(handle, [](auto &, auto &snapshot) { snapshot.flags |= RBD_FLAG_OBJECT_MAP_INVALID; });
}

bool ceph_find_late_ancestor(void *handle, unsigned index, generation *found)
{
    unsigned count = 0;

    visit_inheriting_ancestors(handle, [&](librbd::ImageCtx &ancestor, auto &) {
        if (!ancestor.parent->parent || count++ != index)
            return;
        *found = {ancestor.md_ctx.get_id(), "", "", ancestor.snap_id};
        ancestor.md_ctx.get_namespace().copy(found->namespace_name, GENERATION_NAME_BYTES - 1);
        ancestor.id.copy(found->id, GENERATION_NAME_BYTES - 1);
    });
    return count > index;
}

void ceph_cut_line_above(void *handle, const generation *flattened)
{
    visit_inheriting_ancestors(handle, [&](librbd::ImageCtx &ancestor, auto &snapshot) {
        if (ancestor.md_ctx.get_id() == flattened->pool && ancestor.id == flattened->id)
            snapshot.parent.overlap = 0;
    });
}
