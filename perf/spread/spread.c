/*
 * Sends a weighted mix of commands over the namespaces of a subsystem, and prints the IOPS and the p99 latency.
 * spdk_nvme_perf opens a connection for each namespace, and has one size, no hot spots and only reads and writes.
 *
 * usage: nvme_spread TRANSPORT-ID CORE-MASK CONNECTIONS DEPTH WARMUP-SECONDS SECONDS STREAM...
 * A stream is the fields of `struct stream` with colons between them. perfkit/datapath/mixes.py makes them.
 */
#include <err.h>

#include "spdk/env.h"
#include "spdk/histogram_data.h"
#include "spdk/nvme.h"

#define OBJECT_BYTES (4ULL << 20)
#define QUEUES_PER_CONTROLLER 4
#define MAX_STREAMS 256
/* What the images are filled with, so that a compare succeeds. */
#define FILLER 0xA5

enum operation {
    READ,
    WRITE,
    DEALLOCATE,
    WRITE_ZEROES,
    COMPARE_AND_WRITE,
    OPERATIONS
};

static const char *const g_operation_names[OPERATIONS] = {"read", "write", "deallocate", "write-zeroes",
                                                          "compare-and-write"};

/* Commands of one kind, spread evenly over the first `span_bytes` of some RBD objects of some namespaces. */
struct stream {
    enum operation operation;
    double weight;
    unsigned io_bytes;
    unsigned first_nsid, namespaces;
    unsigned first_object, objects;
    unsigned span_bytes;
};

/* One of the commands that a connection keeps in flight. */
struct slot {
    struct spdk_nvme_ctrlr *controller;
    struct spdk_nvme_qpair *queue;
    void *buffer;
    uint64_t sent_at;
    unsigned unanswered;
};

static struct stream g_streams[MAX_STREAMS];
static unsigned g_stream_count, g_largest_io_bytes;
static double g_total_weight;
static void *g_filler;
static struct spdk_nvme_poll_group *g_group;
static struct spdk_histogram_data *g_latencies;
static uint64_t g_completed;
static unsigned g_in_flight;
static bool g_draining;

static void add_stream(const char *text)
{
    struct stream *stream = &g_streams[g_stream_count++];
    char name[32] = "";
    int fields =
        sscanf(text, "%31[^:]:%lf:%u:%u:%u:%u:%u:%u", name, &stream->weight, &stream->io_bytes, &stream->first_nsid,
               &stream->namespaces, &stream->first_object, &stream->objects, &stream->span_bytes);

    while (stream->operation < OPERATIONS && strcmp(name, g_operation_names[stream->operation])) {
        stream->operation++;
    }
    if (fields != 8 || stream->operation == OPERATIONS || !stream->namespaces || !stream->objects ||
        !stream->io_bytes || stream->io_bytes > stream->span_bytes) {
        errx(2, "%s is not a stream", text);
    }
    g_total_weight += stream->weight;
    g_largest_io_bytes = spdk_max(g_largest_io_bytes, stream->io_bytes);
}

static const struct stream *pick_stream(void)
{
    double point = drand48() * g_total_weight;
    unsigned index = 0;

    while (index + 1 < g_stream_count && point >= g_streams[index].weight) {
        point -= g_streams[index++].weight;
    }
    return &g_streams[index];
}

static void submit(struct slot *slot);

static void completed(void *context, const struct spdk_nvme_cpl *completion)
{
    struct slot *slot = context;

    if (spdk_nvme_cpl_is_error(completion)) {
        errx(1, "I/O error: %s", spdk_nvme_cpl_get_status_string(&completion->status));
    }
    if (--slot->unanswered) {
        return;
    }
    spdk_histogram_data_tally(g_latencies, spdk_get_ticks() - slot->sent_at);
    g_completed++;
    g_in_flight--;
    if (!g_draining) {
        submit(slot);
    }
}

static int send_command(struct slot *slot, enum operation operation, struct spdk_nvme_ns *ns, uint64_t lba,
                        uint32_t blocks)
{
    struct spdk_nvme_dsm_range range = {.starting_lba = lba, .length = blocks};

    slot->unanswered = operation == COMPARE_AND_WRITE ? 2 : 1;
    switch (operation) {
    case READ:
        return spdk_nvme_ns_cmd_read(ns, slot->queue, slot->buffer, lba, blocks, completed, slot, 0);
    case WRITE:
        return spdk_nvme_ns_cmd_write(ns, slot->queue, g_filler, lba, blocks, completed, slot, 0);
    case DEALLOCATE:
        return spdk_nvme_ns_cmd_dataset_management(ns, slot->queue, SPDK_NVME_DSM_ATTR_DEALLOCATE, &range, 1, completed,
                                                   slot);
    case WRITE_ZEROES:
        return spdk_nvme_ns_cmd_write_zeroes(ns, slot->queue, lba, blocks, completed, slot, 0);
    default:
        if (spdk_nvme_ns_cmd_compare(ns, slot->queue, g_filler, lba, blocks, completed, slot,
                                     SPDK_NVME_IO_FLAGS_FUSE_FIRST)) {
            return -EIO;
        }
        return spdk_nvme_ns_cmd_write(ns, slot->queue, g_filler, lba, blocks, completed, slot,
                                      SPDK_NVME_IO_FLAGS_FUSE_SECOND);
    }
}

static void submit(struct slot *slot)
{
    const struct stream *stream = pick_stream();
    uint32_t nsid = stream->first_nsid + lrand48() % stream->namespaces;
    struct spdk_nvme_ns *ns = spdk_nvme_ctrlr_get_ns(slot->controller, nsid);
    uint32_t block_bytes = ns ? spdk_nvme_ns_get_sector_size(ns) : 0;
    uint64_t object = stream->first_object + lrand48() % stream->objects;
    uint64_t offset = object * OBJECT_BYTES + lrand48() % (stream->span_bytes / stream->io_bytes) * stream->io_bytes;

    if (!block_bytes) {
        errx(1, "there is no namespace %u", nsid);
    }
    slot->sent_at = spdk_get_ticks();
    int rc = send_command(slot, stream->operation, ns, offset / block_bytes, stream->io_bytes / block_bytes);
    if (rc) {
        errx(1, "cannot submit: %s", strerror(-rc));
    }
    g_in_flight++;
}

static void disconnected(struct spdk_nvme_qpair *queue, void *context)
{
    errx(1, "a connection failed");
}

static void poll_queues(void)
{
    if (spdk_nvme_poll_group_process_completions(g_group, 0, disconnected) < 0) {
        errx(1, "polling failed");
    }
}

static void poll_for(unsigned seconds)
{
    uint64_t end = spdk_get_ticks() + seconds * spdk_get_ticks_hz();

    while (spdk_get_ticks() < end) {
        poll_queues();
    }
}

static void start_spdk(const char *core_mask)
{
    struct spdk_env_opts env = {.opts_size = sizeof(env)};

    spdk_env_opts_init(&env);
    env.core_mask = core_mask;
    env.no_huge = env.no_pci = true;
    env.mem_size = 256;
    if (spdk_env_init(&env) || !(g_group = spdk_nvme_poll_group_create(NULL, NULL)) ||
        !(g_latencies = spdk_histogram_data_alloc())) {
        errx(1, "cannot start SPDK");
    }
}

static struct spdk_nvme_ctrlr *connect_to(const char *transport, unsigned host)
{
    struct spdk_nvme_transport_id id = {0};
    struct spdk_nvme_ctrlr_opts options;
    struct spdk_nvme_ctrlr *controller;

    spdk_nvme_ctrlr_get_default_ctrlr_opts(&options, sizeof(options));
    options.keep_alive_timeout_ms = 0;
    snprintf(options.hostnqn, sizeof(options.hostnqn), "nqn.2016-06.io.spdk:host%u", host);
    if (spdk_nvme_transport_id_parse(&id, transport) ||
        !(controller = spdk_nvme_connect(&id, &options, sizeof(options)))) {
        errx(1, "cannot connect to %s", transport);
    }
    return controller;
}

static struct spdk_nvme_qpair *add_queue(struct spdk_nvme_ctrlr *controller)
{
    struct spdk_nvme_io_qpair_opts options;
    struct spdk_nvme_qpair *queue;

    spdk_nvme_ctrlr_get_default_io_qpair_opts(controller, &options, sizeof(options));
    options.create_only = true;
    if (!(queue = spdk_nvme_ctrlr_alloc_io_qpair(controller, &options, sizeof(options))) ||
        spdk_nvme_poll_group_add(g_group, queue) || spdk_nvme_ctrlr_connect_io_qpair(controller, queue)) {
        errx(1, "cannot connect an I/O queue");
    }
    return queue;
}

static void *new_buffer(void)
{
    void *buffer = spdk_dma_malloc(g_largest_io_bytes, 4096, NULL);

    if (!buffer) {
        errx(1, "out of memory");
    }
    return memset(buffer, FILLER, g_largest_io_bytes);
}

static struct slot *connect_slots(const char *transport, unsigned connections, unsigned depth)
{
    struct slot *slots = calloc(connections * depth, sizeof(*slots));
    struct spdk_nvme_ctrlr *controller = NULL;

    if (!slots) {
        errx(1, "out of memory");
    }
    for (unsigned connection = 0; connection < connections; connection++) {
        if (connection % QUEUES_PER_CONTROLLER == 0) {
            controller = connect_to(transport, connection / QUEUES_PER_CONTROLLER);
        }
        struct spdk_nvme_qpair *queue = add_queue(controller);

        for (unsigned index = connection * depth; index < (connection + 1) * depth; index++) {
            slots[index] = (struct slot){.controller = controller, .queue = queue, .buffer = new_buffer()};
        }
    }
    return slots;
}

static void find_p99(void *context, uint64_t start, uint64_t end, uint64_t count, uint64_t total, uint64_t so_far)
{
    uint64_t *ticks = context;

    if (!*ticks && count && so_far * 100 >= total * 99) {
        *ticks = end;
    }
}

int main(int argc, char **argv)
{
    if (argc < 8 || argc - 7 > MAX_STREAMS) {
        errx(2, "expected TRANSPORT-ID CORE-MASK CONNECTIONS DEPTH WARMUP-SECONDS SECONDS STREAM...");
    }
    unsigned connections = atoi(argv[3]), depth = atoi(argv[4]), seconds = atoi(argv[6]);
    uint64_t p99_ticks = 0;

    for (int index = 7; index < argc; index++) {
        add_stream(argv[index]);
    }
    start_spdk(argv[2]);
    /* Sides share images, so a run must not retrace the one before it. */
    srand48(spdk_get_ticks());
    g_filler = new_buffer();
    struct slot *slots = connect_slots(argv[1], connections, depth);

    puts("Launching workers");
    for (unsigned index = 0; index < connections * depth; index++) {
        submit(&slots[index]);
    }
    poll_for(atoi(argv[5]));
    g_completed = 0;
    spdk_histogram_data_reset(g_latencies);
    poll_for(seconds);
    /* These two lines are as spdk_nvme_perf prints them. */
    printf("Total : %.2f\n", (double)g_completed / seconds);
    g_draining = true;
    while (g_in_flight) {
        poll_queues();
    }
    spdk_histogram_data_iterate(g_latencies, find_p99, &p99_ticks);
    printf("99.0%% : %.1fus\n", p99_ticks * 1e6 / spdk_get_ticks_hz());
    return 0;
}
