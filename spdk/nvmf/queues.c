#include "nvmf/queues.h"

#include "spdk/log.h"

#include "nvmf/descriptors.h"
#include "util/rpc.h"

/* Beyond this part of the memory, a controller gets one I/O queue. */
#define PLENTY_SHARE 2
/* What one host may have once memory is short, and what discovery may have, which admits anybody. */
#define SCARCE_SHARE 3
#define HOST_SHARE 4
#define DISCOVERY_SHARE 4

struct budget {
    uint64_t total_bytes;
    uint64_t queue_bytes; /* without its commands */
    uint64_t admin_command_bytes, io_command_bytes;
};

enum refusal {
    REFUSAL_NONE,
    REFUSAL_MEMORY,
    REFUSAL_HOST_SHARE,
    REFUSAL_DISCOVERY_SHARE,
    REFUSAL_DESCRIPTORS,
    REFUSAL_COUNT
};

static const char *const REFUSAL_NAMES[REFUSAL_COUNT] = {NULL, "memory", "host_share", "discovery_share",
                                                         "descriptors"};

/* Guards all of these, and each controller's number of queues. */
static pthread_mutex_t g_lock = PTHREAD_MUTEX_INITIALIZER;
static struct budget g_budget;
static uint64_t g_reserved_bytes, g_discovery_bytes;
static uint64_t g_refusals[REFUSAL_COUNT];

/* Not by its subsystem, which may be freed before it is. */
static bool is_discovery(const struct spdk_nvmf_ctrlr *ctrlr)
{
    return ctrlr->cdata.cntrltype == SPDK_NVME_CTRLR_DISCOVERY;
}

static uint64_t io_queue_bytes(const struct spdk_nvmf_ctrlr *ctrlr)
{
    return g_budget.queue_bytes + (ctrlr->vcprop.cap.bits.mqes + 1) * g_budget.io_command_bytes;
}

static uint64_t bytes_with(const struct spdk_nvmf_ctrlr *ctrlr, unsigned io_queues)
{
    uint64_t admin_bytes = g_budget.queue_bytes + ctrlr->max_admin_cmds * g_budget.admin_command_bytes;

    return admin_bytes + (is_discovery(ctrlr) ? 0 : io_queues * io_queue_bytes(ctrlr));
}

/* NVMe counts queues from 0. */
static unsigned io_queues_of(const struct spdk_nvmf_ctrlr *ctrlr)
{
    return ctrlr->feat.number_of_queues.bits.nsqr + 1;
}

static uint64_t bytes_of(const struct spdk_nvmf_ctrlr *ctrlr)
{
    return bytes_with(ctrlr, io_queues_of(ctrlr));
}

static uint64_t bytes_of_host(const struct spdk_nvmf_ctrlr *newcomer)
{
    struct spdk_nvmf_subsystem *subsystem = spdk_nvmf_subsystem_get_first(newcomer->subsys->tgt);
    struct spdk_nvmf_ctrlr *ctrlr;
    uint64_t bytes = 0;

    for (; subsystem; subsystem = spdk_nvmf_subsystem_get_next(subsystem)) {
        /* Anybody can give any name to discovery. */
        if (spdk_nvmf_subsystem_is_discovery(subsystem))
            continue;
        TAILQ_FOREACH (ctrlr, &subsystem->ctrlrs, link)
            bytes += strcmp(ctrlr->hostnqn, newcomer->hostnqn) == 0 ? bytes_of(ctrlr) : 0;
    }
    return bytes;
}

static bool is_plenty_left_after(uint64_t bytes)
{
    return g_reserved_bytes + bytes <= g_budget.total_bytes / PLENTY_SHARE;
}

static enum refusal refusal_of(const struct spdk_nvmf_ctrlr *ctrlr)
{
    uint64_t least = bytes_with(ctrlr, 1);

    if (descriptors_are_spent())
        return REFUSAL_DESCRIPTORS;
    if (g_reserved_bytes + least > g_budget.total_bytes)
        return REFUSAL_MEMORY;
    if (is_discovery(ctrlr) && g_discovery_bytes + least > g_budget.total_bytes / DISCOVERY_SHARE)
        return REFUSAL_DISCOVERY_SHARE;
    bool is_scarce = g_reserved_bytes + least > g_budget.total_bytes - g_budget.total_bytes / SCARCE_SHARE;
    if (!is_discovery(ctrlr) && is_scarce && bytes_of_host(ctrlr) > g_budget.total_bytes / HOST_SHARE)
        return REFUSAL_HOST_SHARE;
    return REFUSAL_NONE;
}

/* For a controller that holds nothing, and for whose first I/O queue there is room. */
static void grant(struct spdk_nvmf_ctrlr *ctrlr, unsigned io_queues)
{
    while (io_queues > 1 && !is_plenty_left_after(bytes_with(ctrlr, io_queues)))
        io_queues--;
    ctrlr->feat.number_of_queues.bits.nsqr = io_queues - 1;
    ctrlr->feat.number_of_queues.bits.ncqr = io_queues - 1;
    g_reserved_bytes += bytes_of(ctrlr);
    g_discovery_bytes += is_discovery(ctrlr) ? bytes_of(ctrlr) : 0;
}

static void take_back(struct spdk_nvmf_ctrlr *ctrlr)
{
    g_reserved_bytes -= bytes_of(ctrlr);
    g_discovery_bytes -= is_discovery(ctrlr) ? bytes_of(ctrlr) : 0;
}

bool queues_reserve(struct spdk_nvmf_ctrlr *ctrlr)
{
    pthread_mutex_lock(&g_lock);
    enum refusal refusal = refusal_of(ctrlr);
    if (refusal == REFUSAL_NONE)
        grant(ctrlr, io_queues_of(ctrlr));
    else
        g_refusals[refusal]++;
    pthread_mutex_unlock(&g_lock);

    if (refusal != REFUSAL_NONE)
        SPDK_ERRLOG_RATELIMIT("Refused a controller (%s): raise the %s limit\n", REFUSAL_NAMES[refusal],
                              refusal == REFUSAL_DESCRIPTORS ? "nofile" : "memory");
    return refusal == REFUSAL_NONE;
}

void queues_negotiate(struct spdk_nvmf_ctrlr *ctrlr, unsigned wanted)
{
    unsigned most = descriptors_are_short() ? 1 : spdk_bit_array_capacity(ctrlr->qpair_mask) - 1;

    pthread_mutex_lock(&g_lock);
    take_back(ctrlr);
    grant(ctrlr, spdk_max(1u, spdk_min(wanted, most)));
    pthread_mutex_unlock(&g_lock);
}

void queues_release(struct spdk_nvmf_ctrlr *ctrlr)
{
    pthread_mutex_lock(&g_lock);
    take_back(ctrlr);
    pthread_mutex_unlock(&g_lock);
}

static void rpc_set_queue_memory(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct budget, total_bytes, spdk_json_decode_uint64),
        RPC_REQUIRED(struct budget, queue_bytes, spdk_json_decode_uint64),
        RPC_REQUIRED(struct budget, admin_command_bytes, spdk_json_decode_uint64),
        RPC_REQUIRED(struct budget, io_command_bytes, spdk_json_decode_uint64),
    };
    struct budget budget;

    /* There is no controller yet, so no other thread looks. Until this call, queues count as free. */
    if (rpc_decode(request, params, decoders, &budget)) {
        g_budget = budget;
        spdk_jsonrpc_send_bool_response(request, true);
    }
}
SPDK_RPC_REGISTER("gateway_set_queue_memory", rpc_set_queue_memory, SPDK_RPC_STARTUP)

static void rpc_get_queue_memory(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(request);

    spdk_json_write_object_begin(w);
    pthread_mutex_lock(&g_lock);
    spdk_json_write_named_uint64(w, "total_bytes", g_budget.total_bytes);
    spdk_json_write_named_uint64(w, "reserved_bytes", g_reserved_bytes);
    spdk_json_write_named_object_begin(w, "refusals");
    for (unsigned refusal = REFUSAL_NONE + 1; refusal < REFUSAL_COUNT; refusal++)
        spdk_json_write_named_uint64(w, REFUSAL_NAMES[refusal], g_refusals[refusal]);
    spdk_json_write_object_end(w);
    pthread_mutex_unlock(&g_lock);
    spdk_json_write_object_end(w);
    spdk_jsonrpc_end_result(request, w);
}
SPDK_RPC_REGISTER("gateway_get_queue_memory", rpc_get_queue_memory, SPDK_RPC_RUNTIME)
