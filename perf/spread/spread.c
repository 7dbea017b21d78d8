/*
 * Random I/O over all the namespaces of a subsystem, through one queue as a real host's core would send it.
 * spdk_nvme_perf opens a connection for each namespace, which would measure connections and not images.
 *
 * usage: nvme_spread TRANSPORT-ID CORE-MASK randread|randwrite BYTES DEPTH WARMUP-SECONDS SECONDS
 */
#include <err.h>

#include "spdk/env.h"
#include "spdk/nvme.h"

#define MAX_NAMESPACES 2048

static struct spdk_nvme_ns *g_namespaces[MAX_NAMESPACES];
static unsigned g_namespace_count;
static struct spdk_nvme_qpair *g_queue;
static bool g_writing;
static uint32_t g_io_bytes;
static uint64_t g_completed;
static unsigned g_in_flight;
static bool g_draining;

static void submit(void *buffer);

static void completed(void *buffer, const struct spdk_nvme_cpl *completion)
{
    if (spdk_nvme_cpl_is_error(completion)) {
        errx(1, "I/O error: %s", spdk_nvme_cpl_get_status_string(&completion->status));
    }
    g_completed++;
    g_in_flight--;
    if (!g_draining) {
        submit(buffer);
    }
}

static void submit(void *buffer)
{
    struct spdk_nvme_ns *ns = g_namespaces[random() % g_namespace_count];
    uint32_t blocks = g_io_bytes / spdk_nvme_ns_get_sector_size(ns);
    uint64_t lba = random() % (spdk_nvme_ns_get_size(ns) / g_io_bytes) * blocks;
    int rc = (g_writing ? spdk_nvme_ns_cmd_write : spdk_nvme_ns_cmd_read)(ns, g_queue, buffer, lba, blocks, completed,
                                                                          buffer, 0);
    if (rc) {
        errx(1, "cannot submit: %s", strerror(-rc));
    }
    g_in_flight++;
}

static void poll_queue(void)
{
    if (spdk_nvme_qpair_process_completions(g_queue, 0) < 0) {
        errx(1, "the connection failed");
    }
}

static void poll_for(unsigned seconds)
{
    uint64_t end = spdk_get_ticks() + seconds * spdk_get_ticks_hz();

    while (spdk_get_ticks() < end) {
        poll_queue();
    }
}

static struct spdk_nvme_ctrlr *connect_to(const char *transport, const char *core_mask)
{
    struct spdk_env_opts env = {.opts_size = sizeof(env)};
    struct spdk_nvme_transport_id id = {0};
    struct spdk_nvme_ctrlr_opts options;
    struct spdk_nvme_ctrlr *controller;

    spdk_env_opts_init(&env);
    env.core_mask = core_mask;
    env.no_huge = env.no_pci = true;
    env.mem_size = 512;
    spdk_nvme_ctrlr_get_default_ctrlr_opts(&options, sizeof(options));
    options.keep_alive_timeout_ms = 0;
    if (spdk_env_init(&env) || spdk_nvme_transport_id_parse(&id, transport) ||
        !(controller = spdk_nvme_connect(&id, &options, sizeof(options))) ||
        !(g_queue = spdk_nvme_ctrlr_alloc_io_qpair(controller, NULL, 0))) {
        errx(1, "cannot connect to %s", transport);
    }
    for (uint32_t nsid = spdk_nvme_ctrlr_get_first_active_ns(controller); nsid && g_namespace_count < MAX_NAMESPACES;
         nsid = spdk_nvme_ctrlr_get_next_active_ns(controller, nsid)) {
        g_namespaces[g_namespace_count++] = spdk_nvme_ctrlr_get_ns(controller, nsid);
    }
    if (!g_namespace_count) {
        errx(1, "the subsystem has no namespace");
    }
    return controller;
}

int main(int argc, char **argv)
{
    if (argc != 8) {
        errx(2, "expected TRANSPORT-ID CORE-MASK randread|randwrite BYTES DEPTH WARMUP-SECONDS SECONDS");
    }
    struct spdk_nvme_ctrlr *controller = connect_to(argv[1], argv[2]);
    int seconds = atoi(argv[7]);

    g_writing = !strcmp(argv[3], "randwrite");
    g_io_bytes = atoi(argv[4]);
    puts("Launching workers");
    for (int depth = atoi(argv[5]); depth > 0; depth--) {
        void *buffer = spdk_dma_malloc(g_io_bytes, 4096, NULL);

        if (!buffer) {
            errx(1, "out of memory");
        }
        submit(memset(buffer, depth | 1, g_io_bytes));
    }
    poll_for(atoi(argv[6]));
    g_completed = 0;
    poll_for(seconds);
    printf("Total : %.2f\n", (double)g_completed / seconds);
    g_draining = true;
    while (g_in_flight) {
        poll_queue();
    }
    return spdk_nvme_detach(controller) != 0;
}
