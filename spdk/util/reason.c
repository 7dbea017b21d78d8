#include "util/reason.h"

#include "spdk/json.h"
#include "spdk/log.h"

#define REASON_ENTRY(constant, name, kind, meaning) [REASON_##constant] = {#name, KIND_##kind, meaning},

static const struct {
    const char *name;
    enum reason_kind kind;
    const char *meaning;
} REASONS[REASON_COUNT] = {FOR_EACH_REASON(REASON_ENTRY)};

static const char *const HEADLINES[] = {
    [KIND_FALLBACK] = "A request took librbd",
    [KIND_FAILURE] = "A request met trouble",
    [KIND_WAIT] = "A command waited",
    [KIND_OSD_EVENT] = "A connection ended or was not made",
};

void reason_count(struct reason_counts *counts, enum reason reason, const char *subject)
{
    static atomic_bool logged[REASON_COUNT];
    enum reason_kind kind = REASONS[reason].kind;

    assert(reason != REASON_NONE);
    if (atomic_fetch_add_explicit(&counts->of[reason], 1, memory_order_relaxed) > 0)
        return;
    if (kind == KIND_FAILURE || !atomic_exchange(&logged[reason], true))
        SPDK_NOTICELOG("%s: %s: %s. From now on this is only counted, as %s.\n", subject, HEADLINES[kind],
                       REASONS[reason].meaning, REASONS[reason].name);
}

void reason_write_counts(struct spdk_json_write_ctx *w, const struct reason_counts *counts, enum reason_kind kind)
{
    spdk_json_write_object_begin(w);
    for (enum reason reason = REASON_NONE + 1; reason < REASON_COUNT; reason++) {
        uint64_t count = counts->of[reason];

        if (count > 0 && REASONS[reason].kind == kind)
            spdk_json_write_named_uint64(w, REASONS[reason].name, count);
    }
    spdk_json_write_object_end(w);
}
