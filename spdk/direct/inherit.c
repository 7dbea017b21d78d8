#include "direct/inherit.h"

#include "spdk/util.h"

#include "direct/cache.h"
#include "direct/read_ahead.h"

/* The objects of one request are read one after another. */
#define MAX_STEPS 16

static void go_on(struct inherited_read *read)
{
    if (inherit(read))
        read->request->done(read->request);
}

static void decline(struct inherited_read *read, enum reason reason)
{
    read->request->declined = reason;
    read->request->done(read->request);
}

static bool is_known_hole(const struct inherited_read *read)
{
    return object_state(read->ancestor->table, read->osd.call.object) == OBJECT_ABSENT;
}

static void hole_checked(struct hole *hole)
{
    struct inherited_read *read = SPDK_CONTAINEROF(hole, struct inherited_read, hole);

    if (is_known_hole(read))
        go_on(read);
    else
        decline(read, REASON_ABSENT_OBJECT);
}

static void check_hole(struct inherited_read *read)
{
    read->hole =
        (struct hole){read->lane->direct, read->ancestor, read->osd.call.object, hole_checked, read->request->home};
    holes_check(&read->hole);
}

static void fetched(struct osd_request *osd)
{
    struct inherited_read *read = SPDK_CONTAINEROF(osd, struct inherited_read, osd), *follower, *next;
    bool has_data = osd->result == 0 && !osd->unanswered;

    LIST_REMOVE(read, entry);
    if (has_data)
        cache_count_miss(osd->call.data.length);
    if (has_data && read->is_for_cache)
        cache_add(read->ancestor->number, read->fetched_at, osd->call.data);
    if (read->stretch.iov_base)
        read_ahead_end(read->stretch.iov_base); /* the request finds its part in the cache */
    else if (has_data)
        read->at += osd->call.data.length;
    LIST_FOREACH_SAFE (follower, &read->followers, entry, next)
        go_on(follower);
    if (has_data || is_known_hole(read))
        go_on(read);
    else if (osd->result == -ENOENT)
        check_hole(read);
    else
        decline(read, osd->unanswered ?: REASON_OSD_ERROR);
}

/* Clones that boot together ask for the same bytes at the same time. */
static bool follow_another(struct inherited_read *read, struct inherited_reads *fetching)
{
    struct inherited_read *leader;

    LIST_FOREACH (leader, fetching, entry) {
        if (leader->ancestor == read->ancestor && read->at - leader->fetched_at < leader->osd.call.data.length) {
            LIST_INSERT_HEAD(&leader->followers, read, entry);
            return true;
        }
    }
    return false;
}

static void consider_reading_ahead(struct inherited_read *read, struct source *source, struct span *data)
{
    uint64_t length = spdk_min(STRETCH_BYTES, source->ancestor->stripe_unit), before = read->at % length;

    if (source->length >= length || !(read->stretch.iov_base = read_ahead_begin()))
        return;
    read->stretch.iov_len = length;
    read->fetched_at -= before;
    source->offset -= before;
    *data = (struct span){&read->stretch, 0, length};
}

static enum reason fetch(struct inherited_read *read, struct source source, struct span data)
{
    struct inherited_reads *fetching = lane_fetches_near(read->lane, read->at / STRETCH_BYTES);

    read->ancestor = source.ancestor;
    read->fetched_at = read->at;
    read->stretch.iov_base = NULL;
    if (cache_exists() && follow_another(read, fetching))
        return REASON_NONE;
    bool is_repeat = cache_exists() && read_ahead_is_due(source.ancestor->number, read->at);
    /* Of an ancestor that does not fit, scattered reads would only push out what is read often. */
    read->is_for_cache = is_repeat || source.ancestor->data_bytes <= cache_capacity();
    if (is_repeat)
        consider_reading_ahead(read, &source, &data);
    read->osd.call = (struct osd_call){
        &source.ancestor->objects, source.object, OSD_READS, 1, {{OSD_OP_READ, source.offset, data.length}}, data};
    read->osd.done = fetched;
    enum reason declined = osd_submit(read->lane->sender, &read->osd);
    if (!declined) {
        LIST_INIT(&read->followers);
        LIST_INSERT_HEAD(fetching, read, entry);
    } else if (read->stretch.iov_base) {
        read_ahead_end(read->stretch.iov_base);
    }
    return declined;
}

bool inherit(struct inherited_read *read)
{
    struct rbd_request *request = read->request;

    while (read->at < read->end) {
        struct source source = ancestry_locate(read->inheritance, read->at, read->end - read->at);
        struct span data = {request->data.iovs, read->at - request->offset, source.length};
        size_t done = source.length;

        if (!source.ancestor) {
            span_zero(data);
        } else if (!(done = cache_read(source.ancestor->number, read->at, data))) {
            bool is_too_long = read->end - read->at > MAX_STEPS * source.ancestor->stripe_unit;

            request->declined = is_too_long ? REASON_MANY_OBJECTS : fetch(read, source, data);
            return request->declined;
        }
        read->at += done;
    }
    return true;
}
