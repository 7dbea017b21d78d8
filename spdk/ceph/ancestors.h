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

        if (snapshot != ancestor->snap_info.end() && snapshot->second.parent.overlap)
            visit(*ancestor, snapshot->second);
    }
}

void ceph_distrust_ancestors_maps(void *handle)
{
    visit_inheriting_ancestors(handle, [](librbd::ImageCtx &ancestor, auto &snapshot) {
        if (ancestor.migration_info.empty())
            snapshot.flags |= RBD_FLAG_OBJECT_MAP_INVALID;
    });
}

bool ceph_find_unsettled_ancestor(void *handle, unsigned index, generation *found)
{
    unsigned count = 0;

    visit_inheriting_ancestors(handle, [&](librbd::ImageCtx &ancestor, auto &) {
        if ((!ancestor.parent->parent && ancestor.migration_info.empty()) || count++ != index)
            return;
        *found = {ancestor.md_ctx.get_id(), "", "", ancestor.snap_id};
        ancestor.md_ctx.get_namespace().copy(found->namespace_name, GENERATION_NAME_BYTES - 1);
        ancestor.id.copy(found->id, GENERATION_NAME_BYTES - 1);
    });
    return count > index;
}

void ceph_correct_ancestor(void *handle, const generation *which, bool has_parent)
{
    visit_inheriting_ancestors(handle, [&](librbd::ImageCtx &ancestor, auto &snapshot) {
        if (ancestor.md_ctx.get_id() != which->pool || ancestor.id != which->id)
            return;
        snapshot.flags |= RBD_FLAG_OBJECT_MAP_INVALID;
        if (!has_parent)
            snapshot.parent.overlap = 0;
    });
}
