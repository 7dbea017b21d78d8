/* Lists the hosts that can do I/O here. SPDK's own call pauses the subsystem, so it cannot be polled. */
#include "nvmf/host_text.h"
#include "nvmf/path.h"

#include "spdk/bit_array.h"

struct census_params {
    uint64_t known_digest;
};

struct census {
    struct spdk_jsonrpc_request *request;
    struct spdk_json_write_ctx *writer; /* NULL during the first walk, which only finds the digest */
    uint64_t known_digest, digest;
};

/* SPDK notices a missed keep-alive up to one time-out late, and so at a different time on each gateway. */
static bool is_usable(const struct spdk_nvmf_ctrlr *ctrlr)
{
    uint64_t timeout_tsc = ctrlr->feat.keep_alive_timer.bits.kato * spdk_get_ticks_hz() / 1000;

    if (timeout_tsc && spdk_get_ticks() > ctrlr->last_keep_alive_tick + timeout_tsc)
        return false;
    return path_of(ctrlr) && spdk_bit_array_find_first_set(ctrlr->qpair_mask, 1) != UINT32_MAX;
}

/* Not linear, so that two different sets of serial numbers do not have the same sum. */
static uint64_t scramble(uint64_t serial)
{
    for (int round = 0; round < 2; round++) {
        serial *= UINT64_C(0x9e3779b97f4a7c15);
        serial ^= serial >> 32;
    }
    return serial;
}

/* A controller belongs to the thread of its admin queue. */
static void visit_reactor(struct spdk_io_channel_iter *iterator)
{
    struct census *census = spdk_io_channel_iter_get_ctx(iterator);
    struct spdk_nvmf_poll_group *group = spdk_io_channel_get_ctx(spdk_io_channel_iter_get_channel(iterator));
    struct spdk_nvmf_qpair *qpair;

    TAILQ_FOREACH (qpair, &group->qpairs, link) {
        const struct spdk_nvmf_ctrlr *ctrlr = qpair->qid == 0 ? qpair->ctrlr : NULL;

        if (!ctrlr || !spdk_nvmf_qpair_is_active(qpair) || !is_usable(ctrlr))
            continue;
        census->digest += scramble(path_of(ctrlr)->serial);
        if (census->writer) {
            spdk_json_write_array_begin(census->writer);
            spdk_json_write_string(census->writer, ctrlr->subsys->subnqn);
            write_host_text(census->writer, ctrlr->hostnqn);
            spdk_json_write_array_end(census->writer);
        }
    }
    spdk_for_each_channel_continue(iterator, 0);
}

static void reply(struct census *census)
{
    spdk_json_write_named_uint64(census->writer, "digest", census->digest);
    spdk_json_write_object_end(census->writer);
    spdk_jsonrpc_end_result(census->request, census->writer);
    free(census);
}

static void listed(struct spdk_io_channel_iter *iterator, int status)
{
    struct census *census = spdk_io_channel_iter_get_ctx(iterator);

    spdk_json_write_array_end(census->writer);
    reply(census);
}

static void digested(struct spdk_io_channel_iter *iterator, int status)
{
    struct census *census = spdk_io_channel_iter_get_ctx(iterator);

    census->writer = spdk_jsonrpc_begin_result(census->request);
    spdk_json_write_object_begin(census->writer);
    if (census->digest == census->known_digest) {
        reply(census);
        return;
    }
    census->digest = 0;
    spdk_json_write_named_array_begin(census->writer, "hosts");
    spdk_for_each_channel(spdk_nvmf_get_first_tgt(), visit_reactor, census, listed);
}

/* Answers with pairs of a subsystem and a host, unless the caller knows them. The digest of none is 0. */
static void rpc_get_hosts(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct census_params, known_digest, spdk_json_decode_uint64),
    };
    struct census_params p = {0};
    struct census *census;

    if (!rpc_decode(request, params, decoders, &p) || !(census = rpc_alloc(request, sizeof(*census))))
        return;
    *census = (struct census){.request = request, .known_digest = p.known_digest};
    spdk_for_each_channel(spdk_nvmf_get_first_tgt(), visit_reactor, census, digested);
}
SPDK_RPC_REGISTER("gateway_get_hosts", rpc_get_hosts, SPDK_RPC_RUNTIME)
