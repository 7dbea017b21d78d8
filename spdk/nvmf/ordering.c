#include "nvmf/ordering.h"

#include "spdk/bdev_module.h"
#include "spdk/likely.h"

#include "nvmf/path.h"

#define REGION_BYTES (4 << 20)
#define BUCKETS 64
#define WIDE BUCKETS
/* A queue that was silent for longer may have been given up meanwhile. TCP resends after 200 ms at the soonest. */
#define SILENCE_MS 100

/* A command that changes data, from its arrival to its completion. */
struct write {
    uint64_t path;
    uint64_t arrival; /* its place in the host's order */
    uint64_t arrived_tsc;
    uint32_t nsid;
    uint64_t first, last; /* blocks */
    unsigned bucket;      /* of its region, or WIDE if it spans several */
    LIST_ENTRY(write) link;
};

LIST_HEAD(write_list, write);

struct bucket {
    pthread_spinlock_t lock;
    struct write_list writes;
    /* The last write here, and the last one by a different path. */
    uint64_t last_path, last_tsc, other_tsc;
} __attribute__((aligned(SPDK_CACHE_LINE_SIZE)));

/* One host's controllers in one subsystem. */
struct host {
    struct bucket buckets[BUCKETS];
    struct write_list wide_writes; /* changed under all the buckets' locks, read under any */
    _Atomic uint64_t arrivals;

    _Alignas(SPDK_CACHE_LINE_SIZE) atomic_uint paths;
    _Atomic uint64_t enlisted_serial; /* paths up to this one may write */
    _Atomic uint64_t joined_tsc, left_tsc;

    /* Guarded by g_hosts_lock. */
    unsigned references;
    const struct spdk_nvmf_subsystem *subsystem;
    char nqn[SPDK_NVMF_NQN_MAX_LEN + 1];
    LIST_ENTRY(host) link;
};

static LIST_HEAD(, host) g_hosts;
static pthread_mutex_t g_hosts_lock = PTHREAD_MUTEX_INITIALIZER;

static void cover_deallocations(struct write *write, struct spdk_nvmf_request *req)
{
    struct spdk_nvme_dsm_range range;
    struct spdk_iov_xfer ranges;

    write->first = UINT64_MAX;
    write->last = 0;
    spdk_iov_xfer_init(&ranges, req->iov, req->iovcnt);
    for (unsigned i = 0; i <= req->cmd->nvme_cmd.cdw10_bits.dsm.nr; i++) {
        if (spdk_iov_xfer_to_buf(&ranges, &range, sizeof(range)) < sizeof(range))
            break;
        write->first = spdk_min(write->first, range.starting_lba);
        write->last = spdk_max(write->last, range.starting_lba + range.length);
    }
}

static bool changes_data(const struct spdk_nvmf_request *req)
{
    uint8_t opcode = req->cmd->nvme_cmd.opc;

    return opcode == SPDK_NVME_OPC_WRITE || opcode == SPDK_NVME_OPC_WRITE_ZEROES ||
           opcode == SPDK_NVME_OPC_DATASET_MANAGEMENT || opcode == SPDK_NVME_OPC_COPY;
}

static struct write *describe_write(struct spdk_nvmf_request *req, const struct spdk_nvmf_ns *ns)
{
    const struct spdk_nvme_cmd *cmd = &req->cmd->nvme_cmd;
    struct write *write = malloc(sizeof(*write));
    uint64_t region_blocks = REGION_BYTES / ns->bdev->blocklen;

    if (!write)
        return NULL;
    *write = (struct write){.path = path_of(req->qpair->ctrlr)->serial, .nsid = ns->nsid};
    write->arrived_tsc = spdk_get_ticks();
    write->first = (uint64_t)cmd->cdw11 << 32 | cmd->cdw10;
    write->last = write->first + (cmd->opc == SPDK_NVME_OPC_COPY ? ns->bdev->max_copy : cmd->cdw12 & 0xffff);
    if (cmd->opc == SPDK_NVME_OPC_DATASET_MANAGEMENT)
        cover_deallocations(write, req);
    uint64_t region = write->first / region_blocks;
    write->bucket = region == write->last / region_blocks ? (region + ns->nsid * 13) % BUCKETS : WIDE;
    return write;
}

#define FOR_EACH_BUCKET(b, host, write)                                                                                \
    for (struct bucket *b = &(host)->buckets[(write)->bucket % BUCKETS];                                               \
         b <= &(host)->buckets[spdk_min((write)->bucket, BUCKETS - 1)]; b++)

static void lock_buckets(struct host *host, const struct write *write)
{
    FOR_EACH_BUCKET (bucket, host, write)
        pthread_spin_lock(&bucket->lock);
}

static void unlock_buckets(struct host *host, const struct write *write)
{
    FOR_EACH_BUCKET (bucket, host, write)
        pthread_spin_unlock(&bucket->lock);
}

static void list_write(struct host *host, struct write *write)
{
    struct write_list *list = write->bucket == WIDE ? &host->wide_writes : &host->buckets[write->bucket].writes;

    LIST_INSERT_HEAD(list, write, link);
}

static void request_completed(struct spdk_nvmf_request *req)
{
    struct host *host = path_of(req->qpair->ctrlr)->host;
    struct write *write = req->hook_ctx;

    lock_buckets(host, write);
    LIST_REMOVE(write, link);
    unlock_buckets(host, write);
    free(write);
    req->hook_ctx = NULL;
}

static bool has_earlier_overlap(const struct write_list *list, const struct write *write)
{
    const struct write *other;

    LIST_FOREACH (other, list, link) {
        if (other->path != write->path && other->arrival < write->arrival && other->nsid == write->nsid &&
            other->first <= write->last && write->first <= other->last)
            return true;
    }
    return false;
}

static bool must_wait(struct host *host, const struct write *write)
{
    FOR_EACH_BUCKET (bucket, host, write) {
        if (has_earlier_overlap(&bucket->writes, write))
            return true;
    }
    return has_earlier_overlap(&host->wide_writes, write);
}

/* When another path last wrote near this write. */
static uint64_t rival_tsc(struct host *host, const struct write *write)
{
    uint64_t latest = 0;

    FOR_EACH_BUCKET (bucket, host, write)
        latest = spdk_max(latest, bucket->last_path == write->path ? bucket->other_tsc : bucket->last_tsc);
    return latest;
}

static void record(struct host *host, const struct write *write, uint64_t now)
{
    FOR_EACH_BUCKET (bucket, host, write) {
        if (bucket->last_path != write->path)
            bucket->other_tsc = bucket->last_tsc;
        bucket->last_path = write->path;
        bucket->last_tsc = now;
    }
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

static enum turn check_write(struct spdk_nvmf_request *req, const struct spdk_nvmf_ns *ns, uint64_t now)
{
    struct spdk_nvmf_qpair *qpair = req->qpair;
    struct path *path = path_of(qpair->ctrlr);
    struct host *host = path->host;
    bool arriving = !req->hook_ctx;
    struct write *write = arriving ? describe_write(req, ns) : req->hook_ctx;
    enum turn turn = TURN_NOW;

    if (!write)
        return TURN_NEVER;
    lock_buckets(host, write);
    if (arriving) {
        write->arrival = ++host->arrivals;
        list_write(host, write);
        req->hook_ctx = write;
    }
    uint64_t rival = rival_tsc(host, write);
    bool suspect = is_doubted(qpair) && rival > spdk_max(qpair->trusted_tsc, path->alive_tsc);
    /* Its data took so long that the host has connected again and written here. */
    if (arriving && req->received_tsc && req->received_tsc < host->joined_tsc && rival > host->joined_tsc)
        turn = TURN_NEVER;
    else if (suspect || path->serial > host->enlisted_serial || must_wait(host, write))
        turn = TURN_LATER;
    else
        record(host, write, now);
    unlock_buckets(host, write);
    if (turn == TURN_LATER && suspect && !path_await_proof(qpair->ctrlr, write->arrived_tsc))
        return TURN_NEVER;
    return turn;
}

static bool is_alone(const struct host *host, const struct spdk_nvmf_qpair *qpair)
{
    if (host->paths > 1)
        return false;
    /* The path that has left may have overtaken writes that are still on their way to this one. */
    uint64_t left_tsc = host->left_tsc;
    return !left_tsc || left_tsc < (is_doubted(qpair) ? qpair->trusted_tsc : qpair->last_io_tsc);
}

enum turn ordering_check(struct spdk_nvmf_request *req, const struct spdk_nvmf_ns *ns)
{
    struct spdk_nvmf_qpair *qpair = req->qpair;

    if (spdk_likely(is_alone(path_of(qpair->ctrlr)->host, qpair)))
        return TURN_NOW;
    uint64_t now = spdk_get_ticks();
    /* A write that was held back is no new sign of life. */
    if (!req->hook_ctx) {
        if (now - qpair->last_io_tsc > SILENCE_MS * spdk_get_ticks_hz() / 1000)
            doubt(qpair, qpair->last_io_tsc, now);
        qpair->last_io_tsc = now;
    }
    return changes_data(req) ? check_write(req, ns, now) : TURN_NOW;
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
        for (int i = 0; i < BUCKETS; i++)
            pthread_spin_init(&host->buckets[i].lock, PTHREAD_PROCESS_PRIVATE);
        LIST_INSERT_HEAD(&g_hosts, host, link);
    }
    if (host)
        host->references++;
    pthread_mutex_unlock(&g_hosts_lock);
    return host;
}

/* Lists the writes that started while the path was alone. They come before all others. */
static void enlist_queue(struct spdk_nvmf_qpair *qpair, struct host *host)
{
    struct spdk_nvmf_request *req;
    uint64_t now = spdk_get_ticks();

    doubt(qpair, qpair->last_io_tsc ?: now, now);
    TAILQ_FOREACH (req, &qpair->outstanding, link) {
        struct spdk_nvmf_ns *ns = _nvmf_subsystem_get_ns(qpair->ctrlr->subsys, req->cmd->nvme_cmd.nsid);

        if (req->hook_ctx || !changes_data(req) || !ns)
            continue;
        /* Going on without it could let an old write land last. */
        if (!(req->hook_ctx = describe_write(req, ns)))
            abort();
        lock_buckets(host, req->hook_ctx);
        list_write(host, req->hook_ctx);
        unlock_buckets(host, req->hook_ctx);
    }
}

struct joining {
    struct host *host;
    uint64_t serial;
};

static void enlist_reactor(struct spdk_io_channel_iter *iterator)
{
    struct joining *joining = spdk_io_channel_iter_get_ctx(iterator);
    struct spdk_nvmf_poll_group *group = spdk_io_channel_get_ctx(spdk_io_channel_iter_get_channel(iterator));
    struct spdk_nvmf_qpair *qpair;

    TAILQ_FOREACH (qpair, &group->qpairs, link) {
        struct path *path = qpair->ctrlr && qpair->qid != 0 ? path_of(qpair->ctrlr) : NULL;

        if (path && path->host == joining->host && path->serial < joining->serial)
            enlist_queue(qpair, joining->host);
    }
    spdk_for_each_channel_continue(iterator, 0);
}

static void all_enlisted(struct spdk_io_channel_iter *iterator, int status)
{
    struct joining *joining = spdk_io_channel_iter_get_ctx(iterator);

    joining->host->enlisted_serial = spdk_max(joining->host->enlisted_serial, joining->serial);
    put_host(joining->host);
    free(joining);
}

static int controller_added(struct spdk_nvmf_ctrlr *ctrlr)
{
    static uint64_t serials;

    if (spdk_nvmf_subsystem_is_discovery(ctrlr->subsys))
        return 0;
    struct path *path = calloc(1, sizeof(*path));
    struct joining *joining = malloc(sizeof(*joining));
    struct host *host = path && joining ? get_host(ctrlr) : NULL;
    if (!host) {
        free(path);
        free(joining);
        return -ENOMEM;
    }
    path->host = host;
    path->serial = ++serials;
    path->alive_tsc = host->joined_tsc = spdk_get_ticks();
    ctrlr->hook_ctx = path;
    host->paths++;
    *joining = (struct joining){get_host(ctrlr), path->serial};
    spdk_for_each_channel(ctrlr->subsys->tgt, enlist_reactor, joining, all_enlisted);
    return 0;
}

static void controller_freed(struct spdk_nvmf_ctrlr *ctrlr)
{
    struct path *path = path_of(ctrlr);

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
    g_nvmf_app_hooks.request_completed = request_completed;
}
