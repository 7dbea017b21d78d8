#include "util/job.h"

#include "spdk/string.h"
#include "spdk/util.h"

static cpu_set_t g_process_cpus;
static struct mailbox *g_app_mailbox;
static unsigned g_running;

void job_remember_affinity(void)
{
    sched_getaffinity(0, sizeof(g_process_cpus), &g_process_cpus);
}

int jobs_init(void)
{
    g_app_mailbox = mailbox_open();
    return g_app_mailbox ? 0 : -ENOMEM;
}

void jobs_fini(void)
{
    /* A job that hangs in Ceph cannot be called off, and may yet post its result. */
    if (g_running == 0)
        mailbox_close(g_app_mailbox);
}

void post_to_app_thread(struct letter *letter)
{
    mailbox_post(g_app_mailbox, letter);
}

static void finish(struct letter *letter)
{
    struct job *job = SPDK_CONTAINEROF(letter, struct job, letter);

    g_running--;
    job->done(job);
}

static void *run(void *arg)
{
    struct job *job = arg;

    pthread_setname_np(pthread_self(), "ceph-call");
    /* Ceph's threads inherit this. They then wait for a reactor to finish its batch instead of preempting it. */
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){0});
    job->rc = job->run(job);
    post_to_app_thread(&job->letter);
    return NULL;
}

void job_start(struct job *job)
{
    pthread_attr_t attributes;
    pthread_t thread;

    g_running++;
    job->letter.deliver = finish;
    job->message[0] = '\0';
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setaffinity_np(&attributes, sizeof(cpu_set_t), job->cpus ? job->cpus : &g_process_cpus);
    int error = pthread_create(&thread, &attributes, run, job);
    pthread_attr_destroy(&attributes);
    if (error) {
        job->rc = job_fail(job, -error, "Cannot start a thread on the chosen CPUs");
        post_to_app_thread(&job->letter);
    }
}

static void start_posted(struct letter *letter)
{
    job_start(SPDK_CONTAINEROF(letter, struct job, letter));
}

void job_post(struct job *job)
{
    job->letter.deliver = start_posted;
    post_to_app_thread(&job->letter);
}

int job_fail(struct job *job, int rc, const char *format, ...)
{
    char what[384];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(what, sizeof(what), format, arguments);
    va_end(arguments);
    snprintf(job->message, sizeof(job->message), "%s: %s", what, spdk_strerror(-rc));
    return rc;
}

void job_reply(struct job *job)
{
    if (job->rc < 0)
        spdk_jsonrpc_send_error_response(job->request, job->rc, job->message);
    else
        spdk_jsonrpc_send_bool_response(job->request, true);
}
