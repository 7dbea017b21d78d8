/* The SmartNIC's data path: SPDK's initiator, crypto and front ends, with our disks and our RBD block device. */
#include "spdk/stdinc.h"
#include "spdk/event.h"
#include "spdk/string.h"
#include "spdk/vhost.h"

#include "nic/idle.h"
#include "nic/link.h"
#include "util/job.h"

static long g_poll_us;

/*
 * The front ends register a host's memory for DMA, rounded out to 2 MiB. RDMA devices refuse that unless it lies on
 * huge pages, and then no RDMA path can connect. The linker sends those calls here, and disks copy for RDMA instead.
 */
int __wrap_spdk_mem_register(void *address, size_t length);
int __wrap_spdk_mem_unregister(void *address, size_t length);

int __wrap_spdk_mem_register(void *address, size_t length)
{
    return 0;
}

int __wrap_spdk_mem_unregister(void *address, size_t length)
{
    return 0;
}

static void usage(void)
{
    printf(" -S <folder>               where to make vhost-user sockets\n");
    printf(" -P <microseconds>         sleep between polls after this long without I/O (default: never)\n");
}

static int parse_option(int option, char *value)
{
    if (option == 'S')
        return spdk_vhost_set_socket_path(value);
    g_poll_us = spdk_strtol(value, 10);
    return g_poll_us < 0 ? -EINVAL : 0;
}

static void started(void *unused)
{
    if (link_start_threads() < 0 || (g_poll_us && idle_start(g_poll_us) < 0))
        _exit(EXIT_FAILURE);
}

/* Nothing here is worth saving, and an orderly end would wait for I/O that has no path. */
static void stop(void)
{
    _exit(EXIT_SUCCESS);
}

int main(int argc, char **argv)
{
    struct spdk_app_opts opts;

    job_remember_affinity();
    spdk_app_opts_init(&opts, sizeof(opts));
    opts.name = "nic";
    opts.shutdown_cb = stop;
    opts.disable_cpumask_locks = true;
    opts.num_entries = 0;
    opts.no_pci = true;
    opts.enable_coredump = false; /* it would hold keys, and the hosts' memory */
    opts.env_context = "--log-level=lib.vhost.config:warning";

    spdk_app_parse_args_rvals_t parsed = spdk_app_parse_args(argc, argv, &opts, "S:P:", NULL, parse_option, usage);
    if (parsed != SPDK_APP_PARSE_ARGS_SUCCESS)
        return parsed == SPDK_APP_PARSE_ARGS_HELP ? EXIT_SUCCESS : EXIT_FAILURE;
    spdk_app_start(&opts, started, NULL);
    fflush(NULL);
    _exit(EXIT_FAILURE);
}
