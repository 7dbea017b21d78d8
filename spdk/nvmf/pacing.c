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
#define KEPT_SAMPLES 32
#define RECENT_SAMPLES 4
#define MIN_DEPTH 16
#define ROUNDS_PER_LATENCY 16
#define FULL_BATCH 16 /* a larger one saves next to nothing */
#define STUCK_MS 100  /* an older command is waiting for something, and no batch would take it along */
#define MIN_ROUND_NS 20000
/* Larger writes do not fit in their command, so they take more rounds, and every gap would hold them up. */
#define MAX_MEAN_WRITE_BYTES (16 * 1024)
/*
 * A queue's promptness falls with each command, and rises by a little more if that is answered without Ceph. So it
 * reaches the top only where more than four in five are.
 */
#define PROMPTNESS_FALL 4
#define PROMPTNESS_RISE 5
#define FULL_PROMPTNESS 128
#define PROMPT_QUEUE_NS (100 * NS_PER_MS)

static _Atomic uint64_t g_max_round_ns;

static __thread struct {
    struct spdk_nvmf_poll_group *group; /* NULL unless it had a command since the last sample */
    uint64_t commands, written_bytes, sampled_ns;
    uint64_t depths[KEPT_SAMPLES]; /* the newest first */
    uint64_t round_ns, round_began_ns, round_began_tsc;
    uint64_t unpaced_until_ns;
} t_pace;

void pacing_note_command(const struct spdk_nvmf_request *request)
{
    t_pace.group = request->qpair->group;
    t_pace.commands++;
    if (request->xfer == SPDK_NVME_DATA_HOST_TO_CONTROLLER)
        t_pace.written_bytes += request->length;
    request->qpair->promptness -= spdk_min(request->qpair->promptness, PROMPTNESS_FALL);
}

void pacing_note_read_done(const struct spdk_nvmf_request *request)
{
    struct spdk_nvmf_qpair *qpair = request->qpair;

    /* No answer from Ceph comes in the round of its command. */
    if (request->received_tsc < t_pace.round_began_tsc)
        return;
    qpair->promptness = spdk_min(qpair->promptness + PROMPTNESS_RISE, FULL_PROMPTNESS);
    if (qpair->promptness == FULL_PROMPTNESS)
        t_pace.unpaced_until_ns = t_pace.round_began_ns + PROMPT_QUEUE_NS;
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

/*
 * How many commands the hosts keep outstanding. A busy host has most of them on its own side, with their answers
 * unread, so only the peak shows that. But a peak may have been a burst, so it counts for at most four times the recent
 * mean.
 */
static uint64_t hosts_depth(uint64_t elapsed_ns)
{
    uint64_t *depths = t_pace.depths, peak = 0, recent = 0;

    if (elapsed_ns > STUCK_MS * NS_PER_MS)
        memset(depths, 0, sizeof(t_pace.depths));
    memmove(depths + 1, depths, sizeof(t_pace.depths) - sizeof(*depths));
    depths[0] = t_pace.group ? moving_commands(t_pace.group) : 0;
    for (int i = 0; i < KEPT_SAMPLES; i++)
        peak = spdk_max(peak, depths[i]);
    for (int i = 0; i < RECENT_SAMPLES; i++)
        recent += depths[i];
    return t_pace.commands ? spdk_min(peak, recent) : 0;
}

static void sample(uint64_t now)
{
    uint64_t elapsed_ns = now - t_pace.sampled_ns;
    uint64_t depth = hosts_depth(elapsed_ns);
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
    if (next_round_ns >= now + MIN_ROUND_NS && now >= t_pace.unpaced_until_ns) {
        nanosleep(&(struct timespec){.tv_nsec = next_round_ns - now}, NULL);
        now = next_round_ns;
    }
    t_pace.round_began_ns = now;
    t_pace.round_began_tsc = spdk_get_ticks();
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
