/* The listeners of the whole group, which SPDK's discovery controller shows to the hosts that a subsystem admits. */
#include "nvmf/subsystem.h"

#include "spdk/string.h"

#define DYNAMIC_CONTROLLER 0xffff
#define ADMIN_QUEUE_SIZE 128

struct listing {
    char nqn[SPDK_NVMF_NQN_MAX_LEN + 1];
    TAILQ_ENTRY(listing) link;
    size_t count;
    struct spdk_nvmf_discovery_log_page_entry entries[];
};

static TAILQ_HEAD(, listing) g_listings = TAILQ_HEAD_INITIALIZER(g_listings);

static struct listing *find_listing(const char *nqn)
{
    struct listing *listing;

    TAILQ_FOREACH (listing, &g_listings, link) {
        if (strcmp(listing->nqn, nqn) == 0)
            return listing;
    }
    return NULL;
}

static int give_entries(const char *nqn, const struct spdk_nvmf_discovery_log_page_entry **entries)
{
    static const struct listing none;
    const struct listing *listing = find_listing(nqn) ?: &none;

    *entries = listing->entries;
    return listing->count;
}

static __attribute__((constructor)) void install(void)
{
    g_nvmf_discovery_source = give_entries;
}

struct entry_params {
    char *trtype, *adrfam, *traddr, *trsvcid;
    bool secure;
    uint16_t portid;
};

static int fill_entry(struct spdk_nvmf_discovery_log_page_entry *entry, const struct entry_params *p)
{
    enum spdk_nvme_transport_type trtype;
    enum spdk_nvmf_adrfam adrfam;

    if (spdk_nvme_transport_id_parse_trtype(&trtype, p->trtype) != 0 ||
        (trtype != SPDK_NVME_TRANSPORT_TCP && trtype != SPDK_NVME_TRANSPORT_RDMA) ||
        spdk_nvme_transport_id_parse_adrfam(&adrfam, p->adrfam) != 0 || strlen(p->traddr) > sizeof(entry->traddr) ||
        strlen(p->trsvcid) > sizeof(entry->trsvcid))
        return -EINVAL;
    entry->trtype = trtype;
    entry->adrfam = adrfam;
    entry->subtype = SPDK_NVMF_SUBTYPE_NVME;
    entry->portid = p->portid;
    entry->cntlid = DYNAMIC_CONTROLLER;
    entry->asqsz = ADMIN_QUEUE_SIZE;
    spdk_strcpy_pad(entry->traddr, p->traddr, sizeof(entry->traddr), ' ');
    spdk_strcpy_pad(entry->trsvcid, p->trsvcid, sizeof(entry->trsvcid), ' ');
    entry->treq.secure_channel =
        p->secure ? SPDK_NVMF_TREQ_SECURE_CHANNEL_REQUIRED : SPDK_NVMF_TREQ_SECURE_CHANNEL_NOT_REQUIRED;
    if (trtype == SPDK_NVME_TRANSPORT_TCP) {
        entry->tsas.tcp.sectype = p->secure ? SPDK_NVME_TCP_SECURITY_TLS_1_3 : SPDK_NVME_TCP_SECURITY_NONE;
    } else {
        entry->tsas.rdma.rdma_qptype = SPDK_NVMF_RDMA_QPTYPE_RELIABLE_CONNECTED;
        entry->tsas.rdma.rdma_prtype = SPDK_NVMF_RDMA_PRTYPE_NONE;
        entry->tsas.rdma.rdma_cms = SPDK_NVMF_RDMA_CMS_RDMA_CM;
    }
    return 0;
}

static int decode_entry(const struct spdk_json_val *value, void *out)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct entry_params, trtype, spdk_json_decode_string),
        RPC_REQUIRED(struct entry_params, adrfam, spdk_json_decode_string),
        RPC_REQUIRED(struct entry_params, traddr, spdk_json_decode_string),
        RPC_REQUIRED(struct entry_params, trsvcid, spdk_json_decode_string),
        RPC_OPTIONAL(struct entry_params, secure, spdk_json_decode_bool),
        RPC_REQUIRED(struct entry_params, portid, spdk_json_decode_uint16),
    };
    struct entry_params p = {0};
    int rc = spdk_json_decode_object(value, decoders, SPDK_COUNTOF(decoders), &p) ?: fill_entry(out, &p);

    free(p.trtype);
    free(p.adrfam);
    free(p.traddr);
    free(p.trsvcid);
    return rc;
}

static int decode_listing(const struct spdk_json_val *value, void *out)
{
    size_t count = 0;

    if (value->type != SPDK_JSON_VAL_ARRAY_BEGIN)
        return -EINVAL;
    for (struct spdk_json_val *v = spdk_json_array_first((struct spdk_json_val *)value); v; v = spdk_json_next(v))
        count++;
    struct listing *listing = calloc(1, sizeof(*listing) + count * sizeof(listing->entries[0]));
    *(struct listing **)out = listing;
    if (!listing)
        return -ENOMEM;
    return spdk_json_decode_array(value, decode_entry, listing->entries, count, &listing->count,
                                  sizeof(listing->entries[0]));
}

static bool same_entries(const struct listing *a, const struct listing *b)
{
    return a->count == b->count && memcmp(a->entries, b->entries, a->count * sizeof(a->entries[0])) == 0;
}

/* Takes the listing over. */
static void publish(const char *nqn, struct listing *listing)
{
    struct listing *old = find_listing(nqn);

    snprintf(listing->nqn, sizeof(listing->nqn), "%s", nqn);
    for (size_t i = 0; i < listing->count; i++)
        memcpy(listing->entries[i].subnqn, listing->nqn, sizeof(listing->nqn));
    bool changed = old ? !same_entries(old, listing) : listing->count > 0;
    if (old)
        TAILQ_REMOVE(&g_listings, old, link);
    free(old);
    if (listing->count)
        TAILQ_INSERT_TAIL(&g_listings, listing, link);
    else
        free(listing);
    if (changed)
        spdk_nvmf_send_discovery_log_notice(spdk_nvmf_get_first_tgt(), NULL);
}

struct discovery_params {
    char *nqn;
    struct listing *entries;
};

/* The subsystem need not exist: its entries can be withdrawn after it is deleted. */
static void rpc_set_discovery(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct discovery_params, nqn, spdk_json_decode_string),
        RPC_REQUIRED(struct discovery_params, entries, decode_listing),
    };
    struct discovery_params p = {0};

    if (rpc_decode(request, params, decoders, &p)) {
        publish(p.nqn, p.entries);
        spdk_jsonrpc_send_bool_response(request, true);
    } else {
        free(p.entries);
    }
    free(p.nqn);
}
SPDK_RPC_REGISTER("gateway_set_discovery", rpc_set_discovery, SPDK_RPC_RUNTIME)
