#include "bdev/footprint.h"

#include "spdk/likely.h"

#include "rbd/sparing.h"

#define KIB 1024
#define MIB (1024 * KIB)
/* What librbd and librados keep for a request to one object, besides its data. */
#define OBJECT_REQUEST_BYTES (16 * KIB)
/* Encrypted data is held as plain text, as cipher text, and in a message. */
#define ENCRYPTED_COPIES 3
#define LARGEST_BYTES (32 * MIB)
#define ZEROING_STRIPES 32

static _Atomic uint64_t g_budget_bytes = 128 * MIB;
static __thread struct shares t_kib;

void footprint_set_budget(uint64_t bytes_per_reactor)
{
    g_budget_bytes = spdk_max(bytes_per_reactor, MIB);
}

void footprint_open(struct rbd_bdev *rbd)
{
    struct footprint *footprint = &rbd->footprint;
    rbd_image_info_t info = {.order = 22};

    rbd_stat(rbd->image.handle, &info, sizeof(info));
    rbd_get_stripe_count(rbd->image.handle, &footprint->stripe_count);
    footprint->stripe_count = spdk_max(footprint->stripe_count, 1);
    footprint->object_bytes = UINT64_C(1) << info.order;
    footprint->data_pool = rbd_get_data_pool_id(rbd->image.handle);
    /* What the image grows by later has no parent. */
    if (rbd->image.is_clone)
        footprint->copied_up =
            object_bits_create(rbd->image.size_bytes + footprint->object_bytes * footprint->stripe_count, info.order);
}

void footprint_free(struct rbd_bdev *rbd)
{
    free(rbd->footprint.copied_up.words);
}

void footprint_find_accounts(struct rbd_bdev *rbd, uint64_t offset, struct share_user *user)
{
    user->accounts[ACCOUNT_NAMESPACE] = (uintptr_t)rbd;
    user->accounts[ACCOUNT_POOL] = 1 + rbd->footprint.data_pool;
    user->accounts[ACCOUNT_OSD] = rbd->direct ? 1 + direct_find_osd(rbd->direct, offset) : 0;
}

static uint64_t object_of_stripe(const struct rbd_bdev *rbd, uint64_t stripe)
{
    uint64_t count = rbd->footprint.stripe_count;
    uint64_t stripes_per_set = rbd->footprint.object_bytes / rbd->image.stripe_unit * count;

    return stripe / stripes_per_set * count + stripe % count;
}

static bool may_need_copy_up(const struct rbd_bdev *rbd, uint64_t stripe)
{
    const struct object_bits *copied_up = &rbd->footprint.copied_up;
    uint64_t object = object_of_stripe(rbd, stripe);

    return object < copied_up->count && !object_bits_test(copied_up, object);
}

static void note_copied_up(struct rbd_bdev *rbd, uint64_t offset, uint64_t length)
{
    uint64_t unit = rbd->image.stripe_unit;

    for (uint64_t stripe = offset / unit; stripe * unit < offset + length; stripe++) {
        uint64_t object = object_of_stripe(rbd, stripe);

        object_bits_assign(&rbd->footprint.copied_up, object, object, true);
    }
}

uint64_t footprint_next_copy_up(const struct rbd_bdev *rbd, const struct rbd_request *request)
{
    uint64_t unit = rbd->image.stripe_unit;

    /* Any clone may have a snapshot by then. A zeroing creates no object, and a compare-and-write waits anyway. */
    if (spdk_likely(!rbd->image.is_clone) || !rbd->image.full_try ||
        (request->operation != RBD_WRITE && request->operation != RBD_COPY))
        return NO_COPY_UP;
    for (uint64_t stripe = request->offset / unit; stripe * unit < request->offset + request->length; stripe++) {
        if (may_need_copy_up(rbd, stripe))
            return spdk_max(stripe * unit, request->offset);
    }
    return NO_COPY_UP;
}

static uint64_t copies(const struct rbd_bdev *rbd)
{
    return rbd->image.spec.encryption.count ? ENCRYPTED_COPIES : 1;
}

static uint64_t largest_bytes(void)
{
    return spdk_min(LARGEST_BYTES, g_budget_bytes / 4);
}

uint64_t footprint_zeroing_piece(const struct rbd_bdev *rbd, const struct rbd_request *request, uint64_t length)
{
    uint64_t stripes = ZEROING_STRIPES;

    if (sparing_applies(&rbd->image, request))
        return length;
    if (rbd->image.is_clone || rbd->image.spec.encryption.count)
        stripes = spdk_max(largest_bytes() / copies(rbd) / rbd->footprint.object_bytes, 1);
    uint64_t piece = rbd->image.stripe_unit * spdk_min(stripes, ZEROING_STRIPES);
    return spdk_min(length, piece - request->offset % piece);
}

static uint64_t estimate_bytes(const struct rbd_bdev *rbd, const struct rbd_request *request)
{
    uint64_t unit = rbd->image.stripe_unit;
    uint64_t first = request->offset / unit, last = (request->offset + request->length - 1) / unit;
    /* Encrypted zeros have to be written out. */
    uint64_t data = request->operation != RBD_ZERO || rbd->image.spec.encryption.count ? request->length : 0;

    if (sparing_applies(&rbd->image, request)) {
        data = request->length + (rbd->image.is_clone ? rbd->footprint.object_bytes : 0);
        return spdk_min(data, SPARING_PIECE_BYTES) * ENCRYPTED_COPIES + SPARING_THREAD_BYTES;
    }
    if (rbd->footprint.copied_up.count && rbd_changes_data(request->operation)) {
        for (uint64_t stripe = first; stripe <= last; stripe++) {
            if (may_need_copy_up(rbd, stripe))
                data += rbd->footprint.object_bytes;
        }
    }
    return data * copies(rbd) + (last - first + 1) * OBJECT_REQUEST_BYTES;
}

/* The share may come on another SPDK thread of this reactor than the command's. */
static void granted(struct share *share)
{
    struct rbd_io *io = SPDK_CONTAINEROF(share, struct rbd_io, share);

    TAILQ_REMOVE(&io->lane->awaiting_share, io, entry);
    counter_add(&io->lane->counters.waiting, -1);
    rbd_request_send_home(&io->request);
}

bool footprint_take(struct rbd_io *io)
{
    struct rbd_bdev *rbd = io->lane->rbd;
    uint32_t kib = spdk_min(estimate_bytes(rbd, &io->request), largest_bytes()) / KIB;

    if (spdk_unlikely(!t_kib.budget))
        shares_init(&t_kib, g_budget_bytes / KIB, largest_bytes() / KIB);
    io->share = (struct share){0};
    if (spdk_likely(share_take_if_plenty(&t_kib, &io->share, kib)))
        return true;
    struct share_user user = {.changes_data = rbd_changes_data(io->request.operation)};
    footprint_find_accounts(rbd, io->request.offset, &user);
    if (share_take(&t_kib, &io->share, kib, &user, granted))
        return true;
    TAILQ_INSERT_TAIL(&io->lane->awaiting_share, io, entry);
    counter_add(&io->lane->counters.waiting, 1);
    rbd_bdev_count(rbd, REASON_LIBRBD_SHARE);
    return false;
}

void footprint_return(struct rbd_io *io)
{
    struct rbd_bdev *rbd = io->lane->rbd;
    const struct rbd_request *request = &io->request;

    share_return(&io->share);
    if (!rbd->footprint.copied_up.count || request->result < 0)
        return;
    if (request->copy_up_at != NO_COPY_UP)
        note_copied_up(rbd, request->copy_up_at, 1);
    else if (request->operation == RBD_WRITE)
        note_copied_up(rbd, request->offset, request->length);
}

void footprint_recall(struct lane *lane)
{
    struct rbd_io *io;

    while ((io = TAILQ_FIRST(&lane->awaiting_share))) {
        share_return(&io->share);
        io->request.result = -EWITHDRAWN;
        granted(&io->share);
    }
}
