/* The gateway's NVMe-oF target: SPDK's application framework with our modules linked in. */
#include "spdk/stdinc.h"
#include "spdk/event.h"

#include <sys/prctl.h>

#include "util/job.h"

static void started(void *unused)
{
}

int main(int argc, char **argv)
{
    struct spdk_app_opts opts;

    /* A target without its control plane would keep serving with nobody to hand its namespaces over. */
    pid_t parent = getppid();
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
        return EXIT_FAILURE;

    job_remember_affinity();
    spdk_app_opts_init(&opts, sizeof(opts));
    opts.name = "nvmf";
    /* Several gateways may share a machine's cores, and nobody reads the trace buffer in /dev/shm. */
    opts.disable_cpumask_locks = true;
    opts.num_entries = 0;
    opts.no_pci = true;

    spdk_app_parse_args_rvals_t parsed = spdk_app_parse_args(argc, argv, &opts, NULL, NULL, NULL, NULL);
    if (parsed != SPDK_APP_PARSE_ARGS_SUCCESS)
        return parsed == SPDK_APP_PARSE_ARGS_HELP ? EXIT_SUCCESS : EXIT_FAILURE;

    int rc = spdk_app_start(&opts, started, NULL);
    /* Ceph's threads may still be running, so its static destructors must not. */
    fflush(NULL);
    _exit(rc == 0 ? EXIT_SUCCESS : EXIT_FAILURE);
}
