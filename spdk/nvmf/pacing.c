#include "nvmf/pacing.h"

#include "bdev/admission.h"
#include "nvmf/subsystem.h"
#include "util/clock.h"
#include "util/rpc.h"
#include "util/shares.h"

#include "spdk_internal/event.h"

#include <stdatomic.h>
#include <sys/prctl.h>

#define SAMPLE_NS 10000000
#define MIN_DEPTH 16
#define ROUNDS_PER_LATENCY 16
#define FULL_BATCH 16 /* a larger one saves next to nothing */
#define STUCK_MS 100  /* an older command is waiting for something, and no batch would take it along */
#define MIN_ROUND_NS 20000
/* Larger writes do not fit in their command, so they take more rounds, and every gap would hold them up. */
#define MAX_MEAN_WRITE_BYTES (16 * 1024)

static _Atomic uint64_t g_max_round_ns;

static __thread struct {
    struct spdk_nvmf_poll_group *group; /* NULL unless it had a command since the last sample */
    uint64_t commands, written_bytes, sampled_ns;
    uint64_t round_ns, round_began_ns;
} t_pace;

void pacing_note_command(const struct spdk_nvmf_request *request)
{
    t_pace.group = request->qpair->group;
    t_pace.commands++;
    if (request->xfer == SPDK_NVME_DATA_HOST_TO_CONTROLLER)
        t_pace.written_bytes += request->length;
}

/* Commands that wait, for a share, in admission, for a sick Ceph or for their host, are no load. */
static uint64_t moving_commands(const struct spdk_nvmf_poll_group *group)
{
    uint64_t stuck_before_tsc = spdk_get_ticks() - STUCK_MS * spdk_get_ticks_hz() / 1000, all = 0, stuck = 0;
    const struct spdk_nvmf_qpair *qpair;
    const struct spdk_nvmf_request *req;

    TAILQ_FOREACH (qpair, &group->qpairs, link) {
        if (qpair->qid == 0 || TAILQ_EMPTY(&qpair->outstanding))
            continue;
        all += qpair->queue_depth;
        /* The oldest come first. */
        TAILQ_FOREACH (req, &qpair->outstanding, link) {
            if (req->received_tsc == 0 || req->received_tsc > stuck_before_tsc)
                break;
            stuck++;
        }
    }
    uint64_t waiting = shares_waiting_here() + spdk_max(stuck, admission_waiting_here());
    return all - spdk_min(waiting, all);
}

static void sample(uint64_t now)
{
    uint64_t elapsed_ns = now - t_pace.sampled_ns;
    uint64_t depth = t_pace.group ? moving_commands(t_pace.group) : 0;
    bool pays = depth >= MIN_DEPTH && t_pace.written_bytes <= t_pace.commands * MAX_MEAN_WRITE_BYTES;
    /* Little's law. */
    uint64_t latency_ns = pays ? depth * elapsed_ns / t_pace.commands : 0;

    t_pace.round_ns = spdk_min(latency_ns / spdk_max(ROUNDS_PER_LATENCY, depth / FULL_BATCH), g_max_round_ns);
    t_pace.group = NULL;
    t_pace.commands = t_pace.written_bytes = 0;
    t_pace.sampled_ns = now;
}

static void before_wait(void)
{
    uint64_t now = clock_ns(CLOCK_MONOTONIC);

    if (now - t_pace.sampled_ns >= SAMPLE_NS)
        sample(now);
    uint64_t next_round_ns = t_pace.round_began_ns + t_pace.round_ns;
    if (next_round_ns >= now + MIN_ROUND_NS) {
        nanosleep(&(struct timespec){.tv_nsec = next_round_ns - now}, NULL);
        now = next_round_ns;
    }
    t_pace.round_began_ns = now;
}

static void rpc_set_pacing(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {{"max_delay_us", 0, spdk_json_decode_uint32}};
    uint32_t max_delay_us;

    if (rpc_decode(request, params, decoders, &max_delay_us)) {
        g_max_round_ns = max_delay_us * UINT64_C(1000);
        spdk_jsonrpc_send_bool_response(request, true);
    }
}
SPDK_RPC_REGISTER("gateway_set_pacing", rpc_set_pacing, SPDK_RPC_RUNTIME)

static __attribute__((constructor)) void install(void)
{
    /* Threads inherit it. The default would add 50 microseconds to each gap. */
    prctl(PR_SET_TIMERSLACK, 1000);
    g_spdk_reactor_before_wait = before_wait;
}
