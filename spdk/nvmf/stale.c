#include "nvmf/stale.h"

#include <openssl/sha.h>

#include "spdk/bdev_module.h"
#include "spdk/likely.h"

#include "bdev/copy_plan.h"
#include "nvmf/orphans.h"
#include "nvmf/path.h"
#include "nvmf/queues.h"
#include "util/spin_lock.h"

#define REGION_BYTES (4 << 20)
#define BUCKETS 64
/* A queue that was silent for longer may have been given up meanwhile. TCP resends after 200 ms at the soonest. */
#define SILENCE_MS 100

/* Who has written lately to the regions that share it. */
struct bucket {
    _Alignas(SPDK_CACHE_LINE_SIZE) spin_lock_t lock;
    /* The last write here, and the last one by a different path. */
    uint64_t last_path, last_tsc, other_tsc;
};

/* One host's controllers in one subsystem. */
struct host {
    struct bucket buckets[BUCKETS];

    _Alignas(SPDK_CACHE_LINE_SIZE) atomic_uint paths;
    _Atomic uint64_t announced_serial; /* paths up to this one may write */
    _Atomic uint64_t joined_tsc, left_tsc;

    /* Guarded by g_hosts_lock. */
    unsigned references;
    const struct spdk_nvmf_subsystem *subsystem;
    char nqn[SPDK_NVMF_NQN_MAX_LEN + 1];
    LIST_ENTRY(host) link;
};

static LIST_HEAD(, host) g_hosts;
static pthread_mutex_t g_hosts_lock = PTHREAD_MUTEX_INITIALIZER;

struct blocks {
    uint64_t first, last;
};

static struct blocks deallocated_blocks(struct spdk_nvmf_request *req)
{
    struct blocks blocks = {UINT64_MAX, 0};
    struct spdk_nvme_dsm_range range;
    struct spdk_iov_xfer ranges;

    spdk_iov_xfer_init(&ranges, req->iov, req->iovcnt);
    for (unsigned i = 0; i <= req->cmd->nvme_cmd.cdw10_bits.dsm.nr; i++) {
        if (spdk_iov_xfer_to_buf(&ranges, &range, sizeof(range)) < sizeof(range))
            break;
        blocks.first = spdk_min(blocks.first, range.starting_lba);
        blocks.last = spdk_max(blocks.last, range.starting_lba + range.length);
    }
    return blocks;
}

/* Those from `first` up to, and without, `end`. */
struct buckets {
    struct bucket *first, *end;
};

/* That of the write's region, or all of them if it spans several. */
static struct buckets buckets_near(struct host *host, struct spdk_nvmf_request *req, const struct spdk_nvmf_ns *ns)
{
    const struct spdk_nvme_cmd *cmd = &req->cmd->nvme_cmd;
    uint64_t region_blocks = REGION_BYTES / ns->bdev->blocklen, first = (uint64_t)cmd->cdw11 << 32 | cmd->cdw10;
    uint64_t more = cmd->opc == SPDK_NVME_OPC_COPY ? COPY_LONGEST_BYTES / ns->bdev->blocklen : cmd->cdw12 & 0xffff;
    struct blocks blocks = {first, first + more};

    if (cmd->opc == SPDK_NVME_OPC_DATASET_MANAGEMENT)
        blocks = deallocated_blocks(req);
    uint64_t region = blocks.first / region_blocks;
    if (region != blocks.last / region_blocks)
        return (struct buckets){host->buckets, host->buckets + BUCKETS};
    struct bucket *bucket = &host->buckets[(region + ns->nsid * 13) % BUCKETS];
    return (struct buckets){bucket, bucket + 1};
}

/* When another path last wrote there. */
static uint64_t rival_tsc(struct buckets near, uint64_t path)
{
    uint64_t latest = 0;

    for (struct bucket *bucket = near.first; bucket < near.end; bucket++) {
        spin_lock(&bucket->lock);
        latest = spdk_max(latest, bucket->last_path == path ? bucket->other_tsc : bucket->last_tsc);
        spin_unlock(&bucket->lock);
    }
    return latest;
}

static void record_write(struct buckets near, uint64_t path, uint64_t now)
{
    for (struct bucket *bucket = near.first; bucket < near.end; bucket++) {
        spin_lock(&bucket->lock);
        if (bucket->last_path != path)
            bucket->other_tsc = bucket->last_tsc;
        bucket->last_path = path;
        bucket->last_tsc = now;
        spin_unlock(&bucket->lock);
    }
}

/* A write that is held back keeps the time of its arrival in `hook_ctx`, which intake.c clears. */
static uint64_t held_since_tsc(const struct spdk_nvmf_request *req)
{
    return (uintptr_t)req->hook_ctx;
}

/* What arrives on the queue from now on may have been sent any time after trusted_tsc. */
static void doubt(struct spdk_nvmf_qpair *qpair, uint64_t trusted_tsc, uint64_t now)
{
    if (qpair->doubted_tsc <= path_of(qpair->ctrlr)->alive_tsc)
        qpair->trusted_tsc = trusted_tsc;
    qpair->doubted_tsc = now;
}

static bool is_doubted(const struct spdk_nvmf_qpair *qpair)
{
    return qpair->doubted_tsc > path_of(qpair->ctrlr)->alive_tsc;
}

static enum staleness check_write(struct spdk_nvmf_request *req, const struct spdk_nvmf_ns *ns, uint64_t now)
{
    struct spdk_nvmf_qpair *qpair = req->qpair;
    struct path *path = path_of(qpair->ctrlr);
    struct host *host = path->host;
    struct buckets near = buckets_near(host, req, ns);
    uint64_t rival = rival_tsc(near, path->serial);

    if (!held_since_tsc(req)) {
        /* Its data took so long that the host has connected again and written here. */
        if (req->received_tsc && req->received_tsc < host->joined_tsc && rival > host->joined_tsc)
            return STALE_YES;
        req->hook_ctx = (void *)(uintptr_t)now;
    }
    if (is_doubted(qpair) && rival > spdk_max(qpair->trusted_tsc, path->alive_tsc))
        return path_await_proof(qpair->ctrlr, held_since_tsc(req)) ? STALE_PERHAPS : STALE_YES;
    if (path->serial > host->announced_serial)
        return STALE_PERHAPS;
    record_write(near, path->serial, now);
    return STALE_NO;
}

static bool is_alone(const struct host *host, const struct spdk_nvmf_qpair *qpair)
{
    if (host->paths > 1)
        return false;
    /* The path that has left may have overtaken writes that are still on their way to this one. */
    uint64_t left_tsc = host->left_tsc;
    return !left_tsc || left_tsc < (is_doubted(qpair) ? qpair->trusted_tsc : qpair->last_io_tsc);
}

static void doubt_if_silent(struct spdk_nvmf_qpair *qpair, uint64_t now)
{
    if (now - qpair->last_io_tsc > SILENCE_MS * spdk_get_ticks_hz() / 1000)
        doubt(qpair, qpair->last_io_tsc, now);
}

void stale_note_arrival(struct spdk_nvmf_qpair *qpair)
{
    if (is_alone(path_of(qpair->ctrlr)->host, qpair))
        return;
    uint64_t now = spdk_get_ticks();
    doubt_if_silent(qpair, now);
    qpair->last_io_tsc = now;
}

enum staleness stale_check(struct spdk_nvmf_request *req, const struct spdk_nvmf_ns *ns, bool has_waited)
{
    struct spdk_nvmf_qpair *qpair = req->qpair;

    if (spdk_likely(is_alone(path_of(qpair->ctrlr)->host, qpair)))
        return STALE_NO;
    uint64_t now = spdk_get_ticks();
    /* A write that was held back is no new sign of life. */
    if (!held_since_tsc(req) && !has_waited) {
        doubt_if_silent(qpair, now);
        qpair->last_io_tsc = now;
    } else if (!held_since_tsc(req) && changes_data(req)) {
        doubt_if_silent(qpair, now);
    }
    return changes_data(req) ? check_write(req, ns, now) : STALE_NO;
}

static void put_host(struct host *host)
{
    pthread_mutex_lock(&g_hosts_lock);
    if (--host->references == 0) {
        LIST_REMOVE(host, link);
        free(host);
    }
    pthread_mutex_unlock(&g_hosts_lock);
}

static struct host *get_host(const struct spdk_nvmf_ctrlr *ctrlr)
{
    struct host *host;

    pthread_mutex_lock(&g_hosts_lock);
    LIST_FOREACH (host, &g_hosts, link) {
        if (host->subsystem == ctrlr->subsys && strcmp(host->nqn, ctrlr->hostnqn) == 0)
            break;
    }
    if (!host && (host = aligned_alloc(_Alignof(struct host), sizeof(*host)))) {
        *host = (struct host){.subsystem = ctrlr->subsys};
        memcpy(host->nqn, ctrlr->hostnqn, sizeof(host->nqn));
        LIST_INSERT_HEAD(&g_hosts, host, link);
    }
    if (host)
        host->references++;
    pthread_mutex_unlock(&g_hosts_lock);
    return host;
}

struct joining {
    struct host *host;
    uint64_t serial;
};

/* The host may have given its older paths up. */
static void announce_to_reactor(struct spdk_io_channel_iter *iterator)
{
    struct joining *joining = spdk_io_channel_iter_get_ctx(iterator);
    struct spdk_nvmf_poll_group *group = spdk_io_channel_get_ctx(spdk_io_channel_iter_get_channel(iterator));
    struct spdk_nvmf_qpair *qpair;
    uint64_t now = spdk_get_ticks();

    TAILQ_FOREACH (qpair, &group->qpairs, link) {
        struct path *path = qpair->ctrlr && qpair->qid != 0 ? path_of(qpair->ctrlr) : NULL;

        if (path && path->host == joining->host && path->serial < joining->serial) {
            doubt(qpair, qpair->last_io_tsc ?: now, now);
            orphan_changes_of(qpair);
        }
    }
    spdk_for_each_channel_continue(iterator, 0);
}

static void announced(struct spdk_io_channel_iter *iterator, int status)
{
    struct joining *joining = spdk_io_channel_iter_get_ctx(iterator);

    joining->host->announced_serial = spdk_max(joining->host->announced_serial, joining->serial);
    put_host(joining->host);
    free(joining);
}

/* Not SPDK's CRC-64: that uses carry-less multiplication even on a processor that lacks it. */
static uint64_t account_of(const char *host_nqn)
{
    uint64_t digest[SHA256_DIGEST_LENGTH / sizeof(uint64_t)] = {0};
    SHA256((const unsigned char *)host_nqn, strlen(host_nqn), (unsigned char *)digest);
    return digest[0];
}

static int controller_added(struct spdk_nvmf_ctrlr *ctrlr)
{
    static uint64_t serials;

    if (!queues_reserve(ctrlr))
        return -ENOMEM;
    if (spdk_nvmf_subsystem_is_discovery(ctrlr->subsys))
        return 0;
    struct path *path = calloc(1, sizeof(*path));
    struct joining *joining = malloc(sizeof(*joining));
    struct host *host = path && joining ? get_host(ctrlr) : NULL;
    if (!host) {
        free(path);
        free(joining);
        queues_release(ctrlr);
        return -ENOMEM;
    }
    path->host = host;
    path->host_account = account_of(ctrlr->hostnqn);
    path->serial = ++serials;
    path->alive_tsc = host->joined_tsc = spdk_get_ticks();
    ctrlr->hook_ctx = path;
    host->paths++;
    *joining = (struct joining){get_host(ctrlr), path->serial};
    spdk_for_each_channel(ctrlr->subsys->tgt, announce_to_reactor, joining, announced);
    return 0;
}

static void controller_freed(struct spdk_nvmf_ctrlr *ctrlr)
{
    struct path *path = path_of(ctrlr);

    queues_release(ctrlr);
    if (!path)
        return;
    path->host->left_tsc = spdk_get_ticks();
    path->host->paths--;
    put_host(path->host);
    free(path);
}

static __attribute__((constructor)) void install(void)
{
    g_nvmf_app_hooks.ctrlr_added = controller_added;
    g_nvmf_app_hooks.ctrlr_freed = controller_freed;
}
