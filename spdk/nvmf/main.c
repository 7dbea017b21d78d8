/* The gateway's NVMe-oF target: SPDK's application framework with our modules linked in. */
#include "spdk/stdinc.h"
#include "spdk/env.h"
#include "spdk/event.h"

#include <rte_memory.h>
#include <sys/prctl.h>

#include "nvmf/heap.h"
#include "util/job.h"

#define THP_EXCEPT_ADVISED 2

/*
 * Without reserved huge pages, DPDK maps its memory from a memfd so that it can be shared, which rules transparent huge
 * pages out. We share it with nobody. The linker sends DPDK's calls here; it then falls back on anonymous memory.
 */
int __wrap_memfd_create(const char *name, unsigned flags);
int __wrap_spdk_env_init(const struct spdk_env_opts *opts);
int __real_spdk_env_init(const struct spdk_env_opts *opts);

int __wrap_memfd_create(const char *name, unsigned flags)
{
    errno = ENOSYS;
    return -1;
}

static int advise_huge_pages(const struct rte_memseg_list *list, void *unused)
{
    madvise(list->base_va, list->len, MADV_HUGEPAGE);
    return 0;
}

int __wrap_spdk_env_init(const struct spdk_env_opts *opts)
{
    int rc = __real_spdk_env_init(opts);

    if (rc == 0 && opts->no_huge) {
        /* The heap is sparse and better off without them. Kernels before 6.18 refuse this, and nothing changes. */
        prctl(PR_SET_THP_DISABLE, 1, THP_EXCEPT_ADVISED, 0, 0);
        rte_memseg_list_walk(advise_huge_pages, NULL);
    }
    return rc;
}

static void started(void *unused)
{
    heap_start_trimming();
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
    /* A core file would hold keys and hosts' data, and writing its gigabytes would delay the restart. */
    opts.enable_coredump = false;
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});

    spdk_app_parse_args_rvals_t parsed = spdk_app_parse_args(argc, argv, &opts, NULL, NULL, NULL, NULL);
    if (parsed != SPDK_APP_PARSE_ARGS_SUCCESS)
        return parsed == SPDK_APP_PARSE_ARGS_HELP ? EXIT_SUCCESS : EXIT_FAILURE;

    int rc = spdk_app_start(&opts, started, NULL);
    /* Ceph's threads may still be running, so its static destructors must not. */
    fflush(NULL);
    _exit(rc == 0 ? EXIT_SUCCESS : EXIT_FAILURE);
}
