#include "direct/ancestry.h"

#include "spdk/stdinc.h"
#include "spdk/util.h"

#include <rbd/librbd.h>

#include "direct/cache.h"
#include "direct/stored_map.h"

/* With any of these, a snapshot's data is simply in its objects. */
#define READABLE_FEATURES                                                                                              \
    (RBD_FEATURE_LAYERING | RBD_FEATURE_STRIPINGV2 | RBD_FEATURE_EXCLUSIVE_LOCK | RBD_FEATURE_OBJECT_MAP |             \
     RBD_FEATURE_FAST_DIFF | RBD_FEATURE_DEEP_FLATTEN | RBD_FEATURE_JOURNALING | RBD_FEATURE_DATA_POOL |               \
     RBD_FEATURE_OPERATIONS | RBD_FEATURE_NON_PRIMARY)

struct held_ancestor {
    struct ancestor *ancestor;
    SLIST_ENTRY(held_ancestor) entry;
};

static pthread_mutex_t g_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, ancestor) g_ancestors;
static uint64_t g_last_number;
static _Atomic uint64_t g_data_bytes; /* of all ancestors */

/* For the data that the ancestor has by its object map, if it has one. Past that one's first page, every object counts.
 */
static void prepare_cache(rados_t rados, struct ancestor *ancestor)
{
    struct object_table *table = ancestor->table;
    uint64_t objects = table->count;

    stored_map_load_snapshot(rados, &ancestor->generation, table, 0);
    for (uint64_t object = 0; object < spdk_min(table->count, OBJECTS_PER_PAGE); object++)
        objects -= object_state(table, object) == OBJECT_ABSENT;
    ancestor->data_bytes = objects * ancestor->stripes_per_object * ancestor->stripe_unit;
    cache_prepare(g_data_bytes += ancestor->data_bytes);
}

static void put_ancestor(struct ancestor *ancestor)
{
    pthread_mutex_lock(&g_lock);
    while (ancestor && --ancestor->references == 0) {
        struct ancestor *parent = ancestor->inheritance.parent;

        LIST_REMOVE(ancestor, entry);
        g_data_bytes -= ancestor->data_bytes;
        object_table_put(ancestor->table);
        free(ancestor);
        ancestor = parent;
    }
    pthread_mutex_unlock(&g_lock);
}

static bool is_readable(const struct generation_facts *facts)
{
    return facts->is_kept && !(facts->features & ~READABLE_FEATURES) && facts->stripe_unit % CACHE_PAGE_BYTES == 0 &&
           strlen(facts->prefix) <= OSD_MAX_PREFIX_BYTES;
}

/* Under the lock. */
static struct ancestor *add_ancestor(const struct ceph_session *session, const struct generation *generation,
                                     const struct generation_facts *facts, struct ancestor *parent)
{
    struct ancestor *ancestor = malloc(sizeof(*ancestor));
    struct object_table *table = object_table_create(facts->object_count);

    if (!ancestor || !table) {
        object_table_put(table);
        free(ancestor);
        return NULL;
    }
    *ancestor = (struct ancestor){
        .number = ++g_last_number,
        .inheritance = {parent, facts->overlap},
        .stripe_unit = facts->stripe_unit,
        .stripe_count = facts->stripe_count,
        .stripes_per_object = (UINT64_C(1) << facts->order) / facts->stripe_unit,
        .table = table,
        .objects = {.pool = facts->data_pool, .snapshot = generation->snapshot},
        .generation = *generation,
        .session = session,
    };
    ancestor->objects.namespace_length = strlen(strcpy(ancestor->objects.namespace, generation->namespace_name));
    ancestor->objects.prefix_length = strlen(strcpy(ancestor->objects.prefix, facts->prefix));
    if (parent)
        parent->references++;
    LIST_INSERT_HEAD(&g_ancestors, ancestor, entry);
    return ancestor;
}

/* Takes a reference, or returns NULL. */
static struct ancestor *get_ancestor(rados_t rados, struct ceph_session *session, const struct generation *generation,
                                     unsigned depth)
{
    struct generation_facts facts;
    struct ancestor *parent = NULL, *ancestor;

    if (depth == MAX_ANCESTORS || generation_read(rados, generation, &facts) < 0 || !is_readable(&facts) ||
        ceph_session_follow_pool(session, facts.data_pool) < 0 ||
        (facts.overlap && !(parent = get_ancestor(rados, session, &facts.parent, depth + 1))))
        return NULL;
    pthread_mutex_lock(&g_lock);
    LIST_FOREACH (ancestor, &g_ancestors, entry) {
        if (ancestor->session == session && ancestor->inheritance.parent == parent &&
            generations_are_equal(&ancestor->generation, generation))
            break;
    }
    bool is_new = !ancestor;
    if (ancestor || (ancestor = add_ancestor(session, generation, &facts, parent)))
        ancestor->references++;
    pthread_mutex_unlock(&g_lock);
    if (ancestor && is_new)
        prepare_cache(rados, ancestor);
    put_ancestor(parent);
    return ancestor;
}

/* Takes the caller's reference over, and returns whether the ancestry now has one. */
static bool hold(struct ancestry *ancestry, struct ancestor *ancestor)
{
    struct held_ancestor *held;

    SLIST_FOREACH(held, &ancestry->held, entry)
    {
        if (held->ancestor == ancestor)
            break;
    }
    if (held || !(held = malloc(sizeof(*held)))) {
        put_ancestor(ancestor);
        return held;
    }
    held->ancestor = ancestor;
    SLIST_INSERT_HEAD(&ancestry->held, held, entry);
    return true;
}

void ancestry_read(struct ancestry *ancestry, rados_t rados, struct ceph_session *session,
                   const struct generation *image, struct inheritance *found)
{
    struct generation_facts facts;

    if (generation_read(rados, image, &facts) < 0 || facts.overlap == 0)
        return;
    /* The image's lock changes hands only after this, so it does not wait for other images' headers without need. */
    if (atomic_exchange(&ancestry->is_outdated, false) || !ancestry->parent ||
        !generations_are_equal(&ancestry->parent->generation, &facts.parent)) {
        struct ancestor *parent = get_ancestor(rados, session, &facts.parent, 0);

        ancestry->parent = parent && hold(ancestry, parent) ? parent : NULL;
    }
    if (ancestry->parent)
        *found = (struct inheritance){ancestry->parent, facts.overlap};
}

void ancestry_free(struct ancestry *ancestry)
{
    struct held_ancestor *held;

    while ((held = SLIST_FIRST(&ancestry->held))) {
        SLIST_REMOVE_HEAD(&ancestry->held, entry);
        put_ancestor(held->ancestor);
        free(held);
    }
}

struct source ancestry_locate(struct inheritance inheritance, uint64_t offset, uint64_t length)
{
    for (; offset < inheritance.overlap; inheritance = inheritance.parent->inheritance) {
        struct ancestor *ancestor = inheritance.parent;
        uint64_t stripe = offset / ancestor->stripe_unit, in_stripe = offset % ancestor->stripe_unit;
        uint64_t row = stripe / ancestor->stripe_count, column = stripe % ancestor->stripe_count;
        uint64_t object = row / ancestor->stripes_per_object * ancestor->stripe_count + column;

        length = spdk_min(length, spdk_min(inheritance.overlap - offset, ancestor->stripe_unit - in_stripe));
        if (object_state(ancestor->table, object) != OBJECT_ABSENT)
            return (struct source){ancestor, object,
                                   row % ancestor->stripes_per_object * ancestor->stripe_unit + in_stripe, length};
    }
    return (struct source){.length = length};
}
