#include "nvmf/demand.h"

#include "spdk/likely.h"

#include "bdev/footprint.h"
#include "nvmf/path.h"
#include "nvmf/stale.h"
#include "util/clock.h"

/* Of each pool, this much is for the bdev layer, the reactors' caches and admin queues. */
#define RESERVE_SHARE 8
#define MAX_RANGES 256
/* For all reactors. Each takes about 2 KiB. */
#define RANGES_BUDGET 16384
/* A namespace with a QoS limit holds buffers for no more than it may transfer in this time. */
#define LIMITED_WINDOW_NS (200 * NS_PER_MS)

/* In the request's `app_data`. */
struct demand {
    struct share buffers, ranges;
    void (*resume)(struct spdk_nvmf_request *req);
    uint64_t waiting_since_ns; /* 0 if it never had to */
};

_Static_assert(sizeof(struct demand) <= sizeof(((struct spdk_nvmf_request *)NULL)->app_data), "it is kept there");

static __thread struct {
    struct shares small_buffers, large_buffers, ranges;
    uint32_t small_bytes;
} t_supply;

static void divide_supply(const struct spdk_nvmf_transport *transport)
{
    struct spdk_iobuf_opts pools;
    uint64_t reactors = spdk_env_get_core_count();
    uint64_t largest = spdk_divide_round_up(transport->opts.max_io_size, transport->opts.io_unit_size);

    spdk_iobuf_get_opts(&pools, sizeof(pools));
    /* The tail of a large command may take a small buffer. */
    uint64_t small = pools.small_pool_count - spdk_min(pools.large_pool_count, pools.small_pool_count) / 2;
    uint64_t large = pools.large_pool_count;
    shares_init(&t_supply.small_buffers, (small - small / RESERVE_SHARE) / reactors, largest);
    shares_init(&t_supply.large_buffers, (large - large / RESERVE_SHARE) / reactors, largest);
    shares_init(&t_supply.ranges, RANGES_BUDGET / reactors, MAX_RANGES);
    t_supply.small_bytes = pools.small_bufsize;
}

static struct demand *demand_of(struct spdk_nvmf_request *req)
{
    struct demand *demand = (struct demand *)req->app_data;

    if (!req->has_app_data) {
        if (spdk_unlikely(!t_supply.small_bytes))
            divide_supply(req->qpair->transport);
        *demand = (struct demand){0};
        req->has_app_data = true;
    }
    return demand;
}

static struct spdk_nvmf_request *request_of(struct demand *demand)
{
    return (struct spdk_nvmf_request *)((char *)demand - offsetof(struct spdk_nvmf_request, app_data));
}

struct rbd_bdev *demand_bdev_of(const struct spdk_nvmf_request *req)
{
    const struct spdk_nvmf_qpair *qpair = req->qpair;

    if (spdk_unlikely(!qpair->ctrlr || qpair->qid == 0 || req->cmd->nvme_cmd.opc == SPDK_NVME_OPC_FABRIC))
        return NULL;
    return rbd_bdev_of(active_bdev(qpair, req->cmd->nvme_cmd.nsid));
}

/* The commands that QoS limits count. */
static bool is_plain_transfer(const struct spdk_nvme_cmd *cmd)
{
    return (cmd->opc == SPDK_NVME_OPC_READ || cmd->opc == SPDK_NVME_OPC_WRITE) && !cmd->fuse;
}

struct share_user demand_user_of(const struct spdk_nvmf_request *req, struct rbd_bdev *rbd)
{
    const struct spdk_nvme_cmd *cmd = &req->cmd->nvme_cmd;
    struct spdk_nvmf_ctrlr *ctrlr = req->qpair->ctrlr;
    /* So the write of a fused pair never waits behind compares that wait for theirs, nor a trim behind writes. */
    struct share_user user = {.changes_data = cmd->opc == SPDK_NVME_OPC_WRITE};
    bool is_plain = is_plain_transfer(cmd);

    /* Admin queues and sockets without a controller each count as one namespace. */
    user.accounts[ACCOUNT_NAMESPACE] = !ctrlr ? 1 : req->qpair->qid == 0 ? 2 : (uintptr_t)ctrlr->subsys;
    user.accounts[ACCOUNT_HOST] = ctrlr && path_of(ctrlr) ? path_of(ctrlr)->host_account : 1;
    if (rbd)
        footprint_find_accounts(rbd, is_plain ? ((uint64_t)cmd->cdw11 << 32 | cmd->cdw10) * rbd->bdev.blocklen : 0,
                                &user);
    /* The others count as a namespace of their own, or they would wait in line behind throttled reads. */
    if (!is_plain) {
        user.accounts[ACCOUNT_NAMESPACE] = ~user.accounts[ACCOUNT_NAMESPACE];
        user.accounts[ACCOUNT_OSD] = 0;
    }
    return user;
}

static bool wait_for_share(struct demand *demand, void (*resume)(struct spdk_nvmf_request *req), struct rbd_bdev *rbd)
{
    demand->resume = resume;
    demand->waiting_since_ns = demand->waiting_since_ns ?: now_ns();
    if (rbd) {
        rbd_bdev_count(rbd, REASON_BUFFER_SHARE);
        stale_note_arrival(request_of(demand)->qpair);
    }
    return false;
}

static void buffers_granted(struct share *share)
{
    struct demand *demand = SPDK_CONTAINEROF(share, struct demand, buffers);

    demand->resume(request_of(demand));
}

static bool may_take_buffers(struct spdk_nvmf_request *req, uint32_t length, void (*resume)(struct spdk_nvmf_request *))
{
    struct demand *demand = demand_of(req);
    uint32_t unit = req->qpair->transport->opts.io_unit_size;
    uint32_t buffers = length <= unit ? 1 : spdk_divide_round_up(length, unit);
    struct shares *shares =
        spdk_min(length, unit) <= t_supply.small_bytes ? &t_supply.small_buffers : &t_supply.large_buffers;
    struct rbd_bdev *rbd = demand_bdev_of(req);
    bool is_limited = rbd && rbd->admission.limits.any && is_plain_transfer(&req->cmd->nvme_cmd);

    if (spdk_likely(!is_limited && share_take_if_plenty(shares, &demand->buffers, buffers)))
        return true;
    struct share_user user = demand_user_of(req, rbd);
    if (is_limited) {
        enum direction direction = user.changes_data ? DIRECTION_WRITE : DIRECTION_READ;
        uint64_t commands = limits_commands_within(&rbd->admission.limits, direction, length, LIMITED_WINDOW_NS);

        /* Two more, so that one is ready while another is under way. */
        user.namespace_limit = (spdk_min(commands, shares->budget) + 2) * buffers;
    }
    return share_take(shares, &demand->buffers, buffers, &user, buffers_granted) || wait_for_share(demand, resume, rbd);
}

static void ranges_granted(struct share *share)
{
    struct demand *demand = SPDK_CONTAINEROF(share, struct demand, ranges);

    demand->resume(request_of(demand));
}

bool demand_may_take_requests(struct spdk_nvmf_request *req, void (*resume)(struct spdk_nvmf_request *req))
{
    const struct spdk_nvme_cmd *cmd = &req->cmd->nvme_cmd;

    if (spdk_likely(cmd->opc != SPDK_NVME_OPC_DATASET_MANAGEMENT) || cmd->cdw10_bits.dsm.nr == 0 || cmd->fuse)
        return true;
    struct demand *demand = demand_of(req);
    uint32_t ranges = cmd->cdw10_bits.dsm.nr + 1;
    if (demand->ranges.shares || share_take_if_plenty(&t_supply.ranges, &demand->ranges, ranges))
        return true;
    struct rbd_bdev *rbd = demand_bdev_of(req);
    struct share_user user = demand_user_of(req, rbd);
    return share_take(&t_supply.ranges, &demand->ranges, ranges, &user, ranges_granted) ||
           wait_for_share(demand, resume, rbd);
}

bool demand_waited_before(const struct spdk_nvmf_request *req, uint64_t when_ns)
{
    const struct demand *demand = (const struct demand *)req->app_data;

    return req->has_app_data && demand->waiting_since_ns && demand->waiting_since_ns < when_ns;
}

static void request_ended(struct spdk_nvmf_request *req)
{
    struct demand *demand = demand_of(req);

    share_return(&demand->buffers);
    if (spdk_unlikely(demand->ranges.shares != NULL))
        share_return(&demand->ranges);
}

static __attribute__((constructor)) void install(void)
{
    g_nvmf_app_hooks.may_take_buffers = may_take_buffers;
    g_nvmf_app_hooks.request_ended = request_ended;
}
