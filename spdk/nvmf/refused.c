#include "nvmf/refused.h"

#include "nvmf/host_text.h"
#include "nvmf/subsystem.h"
#include "util/clock.h"

#define MAX_ENTRIES 128
/* So that one machine that tries name after name cannot push the others out. */
#define MAX_ENTRIES_PER_ADDRESS 16

struct entry {
    struct attempt attempt;
    uint64_t count, first_ns, last_ns;
};

static const char *const REASONS[] = {
    [NVMF_REFUSAL_UNKNOWN_SUBSYSTEM] = "unknown_subsystem",
    [NVMF_REFUSAL_NOT_LISTED] = "not_listed",
    [NVMF_REFUSAL_NO_LISTENER] = "no_listener",
    [NVMF_REFUSAL_NO_ROOM] = "no_room",
    [NVMF_REFUSAL_NO_KEY] = "no_key",
    [NVMF_REFUSAL_WRONG_KEY] = "wrong_key",
    [NVMF_REFUSAL_CONTROLLER_KEY] = "controller_key",
    [NVMF_REFUSAL_UNEXPECTED_TLS] = "unexpected_tls",
};

static pthread_mutex_t g_lock = PTHREAD_MUTEX_INITIALIZER;
static struct entry g_entries[MAX_ENTRIES];
static uint64_t g_total;

static struct entry *older(struct entry *one, struct entry *other)
{
    return one && one->last_ns <= other->last_ns ? one : other;
}

static struct entry *entry_for(const struct attempt *attempt, uint64_t now)
{
    struct entry *oldest = NULL, *oldest_of_address = NULL;
    unsigned of_address = 0;

    for (struct entry *entry = g_entries; entry < g_entries + MAX_ENTRIES; entry++) {
        oldest = older(oldest, entry);
        if (entry->count == 0 || strcmp(entry->attempt.host_address, attempt->host_address) != 0)
            continue;
        if (memcmp(&entry->attempt, attempt, sizeof(*attempt)) == 0)
            return entry;
        oldest_of_address = older(oldest_of_address, entry);
        of_address++;
    }
    struct entry *replaced = of_address < MAX_ENTRIES_PER_ADDRESS ? oldest : oldest_of_address;
    *replaced = (struct entry){.attempt = *attempt, .first_ns = now};
    return replaced;
}

void refused_note(const struct attempt *attempt)
{
    uint64_t now = now_ns();

    pthread_mutex_lock(&g_lock);
    struct entry *entry = entry_for(attempt, now);
    entry->count++;
    entry->last_ns = now;
    g_total++;
    pthread_mutex_unlock(&g_lock);
}

static void host_refused(struct spdk_nvmf_qpair *qpair, enum nvmf_refusal why, const char *subnqn, const char *hostnqn)
{
    struct spdk_nvme_transport_id peer = {0}, local = {0};
    struct attempt attempt = {0};

    spdk_nvmf_qpair_get_peer_trid(qpair, &peer);
    spdk_nvmf_qpair_get_local_trid(qpair, &local);
    attempt_set(attempt.reason, REASONS[why]);
    attempt_set(attempt.subsystem_nqn, subnqn);
    attempt_set(attempt.host_nqn, hostnqn);
    attempt_set(attempt.host_address, peer.traddr);
    attempt_set(attempt.address, local.traddr);
    attempt_set(attempt.port, local.trsvcid);
    refused_note(&attempt);
}

static void write_entry(struct spdk_json_write_ctx *w, const struct entry *entry, uint64_t now)
{
    spdk_json_write_object_begin(w);
    spdk_json_write_named_string(w, "reason", entry->attempt.reason);
    spdk_json_write_name(w, "subsystem_nqn");
    write_host_text(w, entry->attempt.subsystem_nqn);
    spdk_json_write_name(w, "host_nqn");
    write_host_text(w, entry->attempt.host_nqn);
    spdk_json_write_named_string(w, "host_address", entry->attempt.host_address);
    spdk_json_write_named_string(w, "address", entry->attempt.address);
    spdk_json_write_named_uint32(w, "port", atoi(entry->attempt.port));
    spdk_json_write_named_uint64(w, "count", entry->count);
    spdk_json_write_named_uint64(w, "first_ms_ago", (now - entry->first_ns) / NS_PER_MS);
    spdk_json_write_named_uint64(w, "last_ms_ago", (now - entry->last_ns) / NS_PER_MS);
    spdk_json_write_object_end(w);
}

struct refused_params {
    uint64_t known_total;
};

/* Leaves the list out if there has been no refusal since the caller last asked. */
static void rpc_get_refused_hosts(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct refused_params, known_total, spdk_json_decode_uint64),
    };
    struct refused_params p = {0};

    if (!rpc_decode(request, params, decoders, &p))
        return;
    struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(request);
    spdk_json_write_object_begin(w);
    pthread_mutex_lock(&g_lock);
    spdk_json_write_named_uint64(w, "total", g_total);
    if (g_total != p.known_total) {
        uint64_t now = now_ns();

        spdk_json_write_named_array_begin(w, "hosts");
        for (const struct entry *entry = g_entries; entry < g_entries + MAX_ENTRIES && entry->count > 0; entry++)
            write_entry(w, entry, now);
        spdk_json_write_array_end(w);
    }
    pthread_mutex_unlock(&g_lock);
    spdk_json_write_object_end(w);
    spdk_jsonrpc_end_result(request, w);
}
SPDK_RPC_REGISTER("gateway_get_refused_hosts", rpc_get_refused_hosts, SPDK_RPC_RUNTIME)

static __attribute__((constructor)) void install(void)
{
    g_nvmf_host_refused = host_refused;
}
