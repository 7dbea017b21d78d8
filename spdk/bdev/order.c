#include "bdev/order.h"

#include "spdk/util.h"

#define NO_GENERATION UINT64_MAX
#define EMPTY_HULL ((struct range){UINT64_MAX, 0})

/* In rising order, which is the order of locking too. */
#define FOR_EACH_BUCKET(bucket, order, set)                                                                            \
    for (uint64_t left = (set); left && (bucket = &(order)->buckets[__builtin_ctzll(left)]); left &= left - 1)

static bool is_empty(struct range range)
{
    return range.start >= range.end;
}

static bool overlap(struct range a, struct range b)
{
    return spdk_max(a.start, b.start) < spdk_min(a.end, b.end);
}

static void widen(struct range *hull, struct range range)
{
    if (!is_empty(range))
        *hull = (struct range){spdk_min(hull->start, range.start), spdk_max(hull->end, range.end)};
}

static uint64_t buckets_of(struct range range)
{
    if (is_empty(range))
        return 0;
    uint64_t first = range.start / ORDER_REGION_BYTES, count = (range.end - 1) / ORDER_REGION_BYTES - first + 1;
    if (count >= ORDER_BUCKETS)
        return UINT64_MAX;
    uint64_t run = (UINT64_C(1) << count) - 1;
    return run << first % ORDER_BUCKETS | run >> -first % ORDER_BUCKETS;
}

static bool only_reads(const struct claim *claim)
{
    return is_empty(claim->changed);
}

/* It depends on nothing that changes, so a claim that was passed over once need not be looked at again. */
static bool is_in_the_way(const struct claim *earlier, const struct claim *later)
{
    if (only_reads(earlier))
        return false;
    if (only_reads(later))
        return earlier->generation < later->generation && overlap(earlier->changed, later->read);
    return overlap(earlier->changed, later->changed) || overlap(earlier->changed, later->read) ||
           overlap(earlier->read, later->changed);
}

static bool may_have_orphans(struct order *order, uint64_t buckets)
{
    uint64_t generation = order->generation;
    struct order_bucket *bucket;

    /* Until a host has gone, reads need not touch the cache lines that writes keep changing. */
    if (generation == 0)
        return false;
    FOR_EACH_BUCKET (bucket, order, buckets) {
        if (atomic_load_explicit(&bucket->oldest_generation, memory_order_acquire) < generation)
            return true;
    }
    return false;
}

/* Has `place` follow the latest claim before `from` that is in its way. Returns whether there is one. */
static bool follow(struct claim_place *place, struct claim_place *from)
{
    struct claim_place *earlier = TAILQ_PREV(from, claim_places, entry);

    while (earlier && !is_in_the_way(earlier->claim, place->claim))
        earlier = TAILQ_PREV(earlier, claim_places, entry);
    if (earlier)
        LIST_INSERT_HEAD(&earlier->followers, place, follower_entry);
    place->follows = earlier;
    return place->follows;
}

/* Returns whether the claim has to wait here. */
static bool join(struct order_bucket *bucket, struct claim *claim, struct claim_place *place)
{
    bool may_meet = overlap(bucket->hull, claim->changed) || overlap(bucket->hull, claim->read);

    if (TAILQ_EMPTY(&bucket->places))
        atomic_store_explicit(&bucket->oldest_generation, claim->generation, memory_order_release);
    *place = (struct claim_place){claim};
    TAILQ_INSERT_TAIL(&bucket->places, place, entry);
    widen(&bucket->hull, claim->changed);
    widen(&bucket->hull, claim->read);
    return may_meet && follow(place, place);
}

enum order_outcome order_enter(struct order *order, struct claim *claim)
{
    uint64_t buckets = buckets_of(claim->changed) | buckets_of(claim->read);
    struct order_bucket *bucket;
    unsigned blockers = 0;

    claim->buckets = 0;
    if (!buckets || (only_reads(claim) && !may_have_orphans(order, buckets)))
        return ORDER_NOW;
    size_t count = __builtin_popcountll(buckets);
    claim->places =
        count <= SPDK_COUNTOF(claim->few_places) ? claim->few_places : calloc(count, sizeof(*claim->places));
    if (!claim->places)
        return ORDER_NO_MEMORY;
    claim->buckets = buckets;
    /* All at once, so that two claims have the same order in every bucket that they share. */
    FOR_EACH_BUCKET (bucket, order, buckets)
        spin_lock(&bucket->lock);
    claim->generation = order->generation;
    struct claim_place *place = claim->places;
    FOR_EACH_BUCKET (bucket, order, buckets)
        blockers += join(bucket, claim, place++);
    atomic_store_explicit(&claim->blockers, blockers, memory_order_relaxed);
    FOR_EACH_BUCKET (bucket, order, buckets)
        spin_unlock(&bucket->lock);
    return blockers ? ORDER_LATER : ORDER_NOW;
}

bool order_stop_waiting(struct claim *claim)
{
    unsigned blockers = claim->blockers;

    /* One more, which nobody will take away. */
    while (blockers > 0 && !atomic_compare_exchange_weak(&claim->blockers, &blockers, blockers + 1))
        continue;
    return blockers > 0;
}

void order_visit_blockers(struct order *order, struct claim *claim,
                          void (*visit)(struct claim *earlier, const struct claim *claim))
{
    struct claim_place *place = claim->places;
    struct order_bucket *bucket;

    FOR_EACH_BUCKET (bucket, order, claim->buckets) {
        spin_lock(&bucket->lock);
        for (struct claim_place *earlier = place++; (earlier = TAILQ_PREV(earlier, claim_places, entry));) {
            if (is_in_the_way(earlier->claim, claim))
                visit(earlier->claim, claim);
        }
        spin_unlock(&bucket->lock);
    }
}

static void release_followers(struct claim_place *place, struct claim **released)
{
    struct claim_place *follower;

    while ((follower = LIST_FIRST(&place->followers))) {
        struct claim *later = follower->claim;

        LIST_REMOVE(follower, follower_entry);
        if (!follow(follower, place) && --later->blockers == 0) {
            later->next_released = *released;
            *released = later;
        }
    }
}

static void part(struct order_bucket *bucket, struct claim_place *place, struct claim **released)
{
    bool was_first = TAILQ_FIRST(&bucket->places) == place;

    if (place->follows)
        LIST_REMOVE(place, follower_entry);
    release_followers(place, released);
    TAILQ_REMOVE(&bucket->places, place, entry);
    const struct claim_place *first = TAILQ_FIRST(&bucket->places);
    if (was_first)
        atomic_store_explicit(&bucket->oldest_generation, first ? first->claim->generation : NO_GENERATION,
                              memory_order_release);
    if (!first)
        bucket->hull = EMPTY_HULL;
}

void order_leave(struct order *order, struct claim *claim)
{
    struct claim *released = NULL, *next;
    struct order_bucket *bucket;

    if (!claim->buckets)
        return;
    struct claim_place *place = claim->places;
    FOR_EACH_BUCKET (bucket, order, claim->buckets) {
        spin_lock(&bucket->lock);
        part(bucket, place++, &released);
        spin_unlock(&bucket->lock);
    }
    if (claim->places != claim->few_places)
        free(claim->places);
    claim->buckets = 0;
    for (; released; released = next) {
        next = released->next_released;
        released->turn_came(released);
    }
}

void order_orphan_all(struct order *order)
{
    order->generation++;
}

void order_init(struct order *order)
{
    order->generation = 0;
    for (int i = 0; i < ORDER_BUCKETS; i++) {
        order->buckets[i] = (struct order_bucket){.oldest_generation = NO_GENERATION, .hull = EMPTY_HULL};
        TAILQ_INIT(&order->buckets[i].places);
    }
}
