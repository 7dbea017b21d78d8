#include "bdev/footprint.h"

#include "spdk/likely.h"

#include "bdev/copy_up.h"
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
    rbd->data_pool = rbd_get_data_pool_id(rbd->image.handle);
}

void footprint_find_accounts(struct rbd_bdev *rbd, uint64_t offset, struct share_user *user)
{
    user->accounts[ACCOUNT_NAMESPACE] = (uintptr_t)rbd;
    user->accounts[ACCOUNT_POOL] = 1 + rbd->data_pool;
    user->accounts[ACCOUNT_OSD] = rbd->direct ? 1 + direct_find_osd(rbd->direct, offset) : 0;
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
        stripes = spdk_max(largest_bytes() / copies(rbd) / rbd->copy_ups.object_bytes, 1);
    uint64_t piece = rbd->image.stripe_unit * spdk_min(stripes, ZEROING_STRIPES);
    return spdk_min(length, piece - request->offset % piece);
}

static uint64_t estimate_bytes(const struct rbd_bdev *rbd, const struct rbd_request *request)
{
    uint64_t unit = rbd->image.stripe_unit;
    uint64_t first = request->offset / unit, last = (request->offset + request->length - 1) / unit;
    /* Encrypted zeros have to be written out. */
    uint64_t data = request->operation != RBD_ZERO || rbd->image.spec.encryption.count ? request->length : 0;

    if (request->operation == RBD_SURVEY)
        return SPARING_THREAD_BYTES;
    /* As librbd has read it, besides, and the thread that checks the source. */
    if (request->source)
        data +=
            request->length * (request->source->spec.encryption.count ? ENCRYPTED_COPIES : 1) + SPARING_THREAD_BYTES;
    if (sparing_applies(&rbd->image, request)) {
        data = request->length + (rbd->image.is_clone ? rbd->copy_ups.object_bytes : 0);
        return spdk_min(data, SPARING_PIECE_BYTES) * ENCRYPTED_COPIES + SPARING_THREAD_BYTES;
    }
    if (spdk_unlikely(rbd->image.is_clone) && (rbd_changes_data(request->operation) || rbd->image.migrates_snapshots))
        data += copy_up_bytes(rbd, request);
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
    share_return(&io->share);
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
