// A part of session.cc, which keeps a flatten from losing data when an OSD refuses a copy-up, as a full one does.
//
// librbd runs other clients' flattens while it has an image's lock. Under a snapshot it sends two calls for each object
// without waiting in between: the copy-up, and a write of no bytes. If only the second succeeds, it leaves an empty
// object that hides the parent's data. librbd has no hook for this, so we stand in for the function that takes its
// calls, and make such a write fail unless its object exists.
#pragma once

#include <algorithm>
#include <dlfcn.h>

#include "common/version.h"
#include "osdc/Objecter.h"

#define OP_SUBMIT "_ZN8Objecter9op_submitEPNS_2OpEPmPi"

static bool library_matches_headers()
{
    return strcmp(ceph_version_to_str(), CEPH_HEADERS_VERSION) == 0;
}

// Any other call with such a write also has the copy-up, a check for the object, or a hint for creating it.
static bool follows_copy_up_of_flatten(const Objecter::Op &call)
{
    auto writes_nothing = [](const OSDOp &each) {
        return each.op.op == CEPH_OSD_OP_WRITE && each.op.extent.length == 0;
    };
    auto stands_alone = [](const OSDOp &each) {
        return each.op.op == CEPH_OSD_OP_CALL || each.op.op == CEPH_OSD_OP_STAT ||
               each.op.op == CEPH_OSD_OP_SETALLOCHINT;
    };

    return !call.snapc.snaps.empty() && std::ranges::any_of(call.ops, writes_nothing) &&
           std::ranges::none_of(call.ops, stands_alone);
}

// As librbd does for a clone's other writes. Each op has an entry in four more lists, for its answer.
static void require_object(Objecter::Op &call)
{
    call.ops.emplace(call.ops.begin())->op.op = CEPH_OSD_OP_STAT;
    call.out_bl.emplace(call.out_bl.begin());
    call.out_handler.emplace(call.out_handler.begin());
    call.out_rval.emplace(call.out_rval.begin());
    call.out_ec.emplace(call.out_ec.begin());
}

__attribute__((visibility("default"))) void submit_call(Objecter *, Objecter::Op *, ceph_tid_t *, int *) asm(OP_SUBMIT);

void submit_call(Objecter *objecter, Objecter::Op *call, ceph_tid_t *id, int *budget)
{
    static const auto real_submit = reinterpret_cast<decltype(&submit_call)>(dlsym(RTLD_NEXT, OP_SUBMIT));
    // With other libraries no image has full-try.
    static const bool knows_layout = library_matches_headers();

    if (knows_layout && follows_copy_up_of_flatten(*call))
        require_object(*call);
    real_submit(objecter, call, id, budget);
}
