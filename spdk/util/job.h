/*
 * Blocking calls run on a short-lived thread each, so a call that hangs delays neither a reactor nor another call,
 * and an idle target has no threads to show for its images.
 */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/jsonrpc.h"
#include "spdk/queue.h"

#include "util/mailbox.h"

struct job {
    int (*run)(struct job *job);   /* on the job's own thread; returns 0 or -errno */
    void (*done)(struct job *job); /* then on the app thread; may free the job */
    const cpu_set_t *cpus;         /* inherited by any thread that Ceph starts; NULL for the process's */
    struct spdk_jsonrpc_request *request;
    int rc;
    char message[512];
    struct letter letter;
    STAILQ_ENTRY(job) entry; /* for whoever holds it back before it starts */
};

/* Call before SPDK pins the main thread to a core. */
void job_remember_affinity(void);

int jobs_init(void);
void jobs_fini(void);

/* On the app thread; and from any other. */
void job_start(struct job *job);
void job_post(struct job *job);

/* Sets the job's message to the formatted text and the meaning of rc, and returns rc. */
int job_fail(struct job *job, int rc, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Answers the job's request with `true` or with its error. */
void job_reply(struct job *job);

/* For Ceph's threads, which must not take from SPDK's message pool. */
void post_to_app_thread(struct letter *letter);
