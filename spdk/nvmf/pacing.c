#include "nvmf/pacing.h"

#include "nvmf/subsystem.h"

#include "spdk_internal/event.h"

#include <sys/prctl.h>

#define NS_PER_SEC 1000000000ULL
#define SAMPLE_NS 10000000
#define MIN_DEPTH 16
#define ROUNDS_PER_LATENCY 32
#define MIN_ROUND_NS 20000
#define MAX_ROUND_NS 100000

static __thread struct {
    struct spdk_nvmf_poll_group *group; /* NULL unless it had a command since the last sample */
    uint64_t commands, sampled_ns;
    uint64_t round_ns, round_began_ns;
} t_pace;

void pacing_note_command(struct spdk_nvmf_poll_group *group)
{
    t_pace.group = group;
    t_pace.commands++;
}

static uint64_t commands_in_flight(const struct spdk_nvmf_poll_group *group)
{
    const struct spdk_nvmf_qpair *qpair;
    uint64_t depth = 0;

    TAILQ_FOREACH (qpair, &group->qpairs, link)
        depth += qpair->qid != 0 ? qpair->queue_depth : 0;
    return depth;
}

static void sample(uint64_t now_ns)
{
    uint64_t elapsed_ns = now_ns - t_pace.sampled_ns;
    uint64_t depth = t_pace.group ? commands_in_flight(t_pace.group) : 0;
    /* Little's law. */
    uint64_t latency_ns = depth >= MIN_DEPTH ? depth * elapsed_ns / t_pace.commands : 0;

    t_pace.round_ns = spdk_min(latency_ns / ROUNDS_PER_LATENCY, MAX_ROUND_NS);
    t_pace.group = NULL;
    t_pace.commands = 0;
    t_pace.sampled_ns = now_ns;
}

static void before_wait(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    uint64_t now_ns = time.tv_sec * NS_PER_SEC + time.tv_nsec;
    if (now_ns - t_pace.sampled_ns >= SAMPLE_NS)
        sample(now_ns);
    uint64_t next_round_ns = t_pace.round_began_ns + t_pace.round_ns;
    if (next_round_ns >= now_ns + MIN_ROUND_NS) {
        nanosleep(&(struct timespec){.tv_nsec = next_round_ns - now_ns}, NULL);
        now_ns = next_round_ns;
    }
    t_pace.round_began_ns = now_ns;
}

static __attribute__((constructor)) void install(void)
{
    /* Threads inherit it. The default would add 50 microseconds to each gap. */
    prctl(PR_SET_TIMERSLACK, 1000);
    g_spdk_reactor_before_wait = before_wait;
}
