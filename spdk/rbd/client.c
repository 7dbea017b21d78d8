#include "rbd/client.h"

#include "osd/queue.h"
#include "rbd/fenced.h"
#include "util/job.h"
#include "util/rpc.h"

#define FSID_BYTES 37

static TAILQ_HEAD(, rbd_client) g_clients = TAILQ_HEAD_INITIALIZER(g_clients);

/* Set last, so that neither ceph.conf, the monitors nor the caller can change them. */
static const char *const SAFETY_OPTIONS[][2] = {
    /* An acknowledged write is on the OSDs. */
    {"rbd_cache", "false"},
    {"rbd_persistent_cache_mode", "disabled"},
    /* A write that timed out could still land after a newer one. */
    {"rados_osd_op_timeout", "0"},
    /* These throttles block the caller. The NVMe queues bound the requests instead. */
    {"objecter_inflight_ops", "0"},
    {"objecter_inflight_op_bytes", "0"},
    /* Without its own copy, librbd never completes a write that it fails for want of the lock. */
    {"rbd_disable_zero_copy_writes", "true"},
    /* A stranger whose lock we break must not write afterwards. */
    {"rbd_blocklist_on_break_lock", "true"},
};

struct client_job {
    struct job job;
    struct rbd_client *client;
    struct spdk_json_val *options;
    char *address;
};

static struct rbd_client *find_client(const char *name)
{
    struct rbd_client *client;

    TAILQ_FOREACH (client, &g_clients, link) {
        if (strcmp(client->name, name) == 0)
            return client;
    }
    return NULL;
}

struct rbd_client *rbd_client_get(const char *name)
{
    struct rbd_client *client = find_client(name);

    assert(spdk_thread_is_app_thread(NULL));
    if (!client || !client->address)
        return NULL;
    client->users++;
    return client;
}

void rbd_client_put(struct rbd_client *client)
{
    assert(client->users > 0);
    client->users--;
}

struct ceph_session *rbd_client_session(const struct rbd_client *client, const char **obstacle)
{
    char fsid[FSID_BYTES] = "";

    rados_cluster_fsid(client->rados, fsid, sizeof(fsid));
    return ceph_session_open(rados_cct(client->rados), fsid, obstacle);
}

static void free_client(struct rbd_client *client)
{
    free(client->name);
    free(client->user_id);
    free(client->config_file);
    free(client->address);
    free(client);
}

static int set_option(struct job *job, rados_t rados, const char *name, const char *value)
{
    int rc = name && value ? rados_conf_set(rados, name, value) : -EINVAL;

    return rc < 0 ? job_fail(job, rc, "Cannot set Ceph option %s", name ? name : "") : 0;
}

static int configure(struct client_job *call)
{
    struct rbd_client *client = call->client;
    int rc = rados_conf_read_file(client->rados, client->config_file);

    if (rc < 0)
        return job_fail(&call->job, rc, "Cannot read %s", client->config_file);
    struct spdk_json_val *key = call->options ? spdk_json_object_first(call->options) : NULL;
    for (; key && rc == 0; key = spdk_json_next(key)) {
        char *name = spdk_json_strdup(key), *value = spdk_json_strdup(key + 1);

        rc = set_option(&call->job, client->rados, name, value);
        free(name);
        free(value);
    }
    for (size_t i = 0; i < SPDK_COUNTOF(SAFETY_OPTIONS) && rc == 0; i++)
        rc = set_option(&call->job, client->rados, SAFETY_OPTIONS[i][0], SAFETY_OPTIONS[i][1]);
    return rc;
}

static void count_stall(uint32_t osd)
{
    osd_count_event(osd, REASON_LIBRADOS_STALLED);
}

static int connect_client(struct job *job)
{
    struct client_job *call = SPDK_CONTAINEROF(job, struct client_job, job);
    struct rbd_client *client = call->client;
    int rc = rados_create(&client->rados, client->user_id);

    if (rc < 0)
        return job_fail(job, rc, "Cannot create a Ceph client");
    rc = configure(call);
    if (rc == 0 &&
        ((rc = rados_connect(client->rados)) < 0 || (rc = rados_getaddrs(client->rados, &call->address)) < 0))
        job_fail(job, rc, "Cannot connect to Ceph as client.%s", client->user_id);
    if (rc < 0)
        rados_shutdown(client->rados);
    else
        ceph_watch_for_stalls(client->rados, count_stall);
    return rc;
}

static void client_connected(struct job *job)
{
    struct client_job *call = SPDK_CONTAINEROF(job, struct client_job, job);

    if (job->rc < 0) {
        TAILQ_REMOVE(&g_clients, call->client, link);
        free_client(call->client);
        job_reply(job);
    } else {
        struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(job->request);

        call->client->address = call->address;
        spdk_json_write_object_begin(w);
        spdk_json_write_named_string(w, "address", call->address);
        spdk_json_write_object_end(w);
        spdk_jsonrpc_end_result(job->request, w);
    }
    free(call);
}

static int decode_cpus(const struct spdk_json_val *value, void *out)
{
    uint32_t cpus[CPU_SETSIZE];
    size_t count;

    if (spdk_json_decode_array(value, spdk_json_decode_uint32, cpus, CPU_SETSIZE, &count, sizeof(cpus[0])))
        return -EINVAL;
    for (size_t i = 0; i < count; i++) {
        if (cpus[i] >= CPU_SETSIZE)
            return -EINVAL;
        CPU_SET(cpus[i], (cpu_set_t *)out);
    }
    return 0;
}

static int decode_options(const struct spdk_json_val *value, void *out)
{
    return value->type == SPDK_JSON_VAL_OBJECT_BEGIN ? rpc_decode_raw(value, out) : -EINVAL;
}

struct create_params {
    char *name, *user_id, *config_file;
    cpu_set_t cpus;
    struct spdk_json_val *options;
};

static void rpc_client_create(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct create_params, name, spdk_json_decode_string),
        RPC_REQUIRED(struct create_params, user_id, spdk_json_decode_string),
        RPC_REQUIRED(struct create_params, config_file, spdk_json_decode_string),
        RPC_OPTIONAL(struct create_params, cpus, decode_cpus),
        RPC_OPTIONAL(struct create_params, options, decode_options),
    };
    struct create_params p = {0};
    struct rbd_client *client = rpc_alloc(request, sizeof(*client));
    struct client_job *call = NULL;

    if (!client)
        return;
    bool valid = rpc_decode(request, params, decoders, &p);
    *client = (struct rbd_client){.name = p.name, .user_id = p.user_id, .config_file = p.config_file};
    if (valid && find_client(p.name))
        rpc_fail(request, -EEXIST, "Ceph client %s exists", p.name);
    else if (valid)
        call = rpc_alloc(request, sizeof(*call));
    if (!call) {
        free_client(client);
        return;
    }
    client->cpu_storage = p.cpus;
    client->cpus = CPU_COUNT(&p.cpus) ? &client->cpu_storage : NULL;
    TAILQ_INSERT_TAIL(&g_clients, client, link);
    call->client = client;
    call->options = p.options;
    call->job = (struct job){.run = connect_client, .done = client_connected, .cpus = client->cpus, .request = request};
    job_start(&call->job);
}
SPDK_RPC_REGISTER("rbd_client_create", rpc_client_create, SPDK_RPC_RUNTIME)

static int shut_client_down(struct job *job)
{
    rados_shutdown(SPDK_CONTAINEROF(job, struct client_job, job)->client->rados);
    return 0;
}

static void client_shut_down(struct job *job)
{
    struct client_job *call = SPDK_CONTAINEROF(job, struct client_job, job);

    job_reply(job);
    free_client(call->client);
    free(call);
}

static void rpc_client_delete(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {{"name", 0, spdk_json_decode_string}};
    char *name = NULL;

    if (rpc_decode(request, params, decoders, &name)) {
        struct rbd_client *client = find_client(name);
        struct client_job *call;

        if (!client) {
            rpc_fail(request, -ENODEV, "No Ceph client %s", name);
        } else if (client->users || !client->address) {
            rpc_fail(request, -EBUSY, "Ceph client %s is in use", name);
        } else if ((call = rpc_alloc(request, sizeof(*call)))) {
            TAILQ_REMOVE(&g_clients, client, link);
            call->client = client;
            call->job = (struct job){.run = shut_client_down, .done = client_shut_down, .request = request};
            job_start(&call->job);
        }
    }
    free(name);
}
SPDK_RPC_REGISTER("rbd_client_delete", rpc_client_delete, SPDK_RPC_RUNTIME)

/* One job per client, so that the round trips to the monitor overlap. */
struct map_wait {
    struct job outcome;
    unsigned pending;
    struct client_map_wait {
        struct job job;
        struct rbd_client *client;
        struct map_wait *all;
    } clients[];
};

static int wait_for_session_map(rados_t rados)
{
    char fsid[FSID_BYTES] = "";

    rados_cluster_fsid(rados, fsid, sizeof(fsid));
    struct ceph_session *session = ceph_session_find(rados_cct(rados), fsid);
    /* A session that is yet to be opened starts from the newest map. */
    return session ? ceph_session_await_latest_map(session) : 0;
}

static int wait_for_map(struct job *job)
{
    struct rbd_client *client = SPDK_CONTAINEROF(job, struct client_map_wait, job)->client;
    int rc = exit_if_fenced(rados_wait_for_latest_osdmap(client->rados)) ?: wait_for_session_map(client->rados);

    return rc < 0 ? job_fail(job, rc, "Ceph client %s cannot get the OSD map", client->name) : 0;
}

static void leave_map_wait(struct map_wait *all)
{
    if (--all->pending == 0) {
        job_reply(&all->outcome);
        free(all);
    }
}

static void map_arrived(struct job *job)
{
    struct client_map_wait *one = SPDK_CONTAINEROF(job, struct client_map_wait, job);

    rbd_client_put(one->client);
    if (job->rc < 0)
        one->all->outcome = *job;
    leave_map_wait(one->all);
}

static void rpc_wait_for_osdmap(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    struct rbd_client *client;
    size_t count = 0;

    TAILQ_FOREACH (client, &g_clients, link)
        count++;
    struct map_wait *all = rpc_alloc(request, sizeof(*all) + count * sizeof(all->clients[0]));
    if (!all)
        return;
    all->outcome.request = request;
    all->pending = 1;
    struct client_map_wait *one = all->clients;
    TAILQ_FOREACH (client, &g_clients, link) {
        /* One that is still connecting has yet to ask for its first map. */
        if (!client->address)
            continue;
        client->users++;
        all->pending++;
        *one = (struct client_map_wait){{.run = wait_for_map, .done = map_arrived, .request = request}, client, all};
        job_start(&one++->job);
    }
    leave_map_wait(all);
}
SPDK_RPC_REGISTER("rbd_wait_for_osdmap", rpc_wait_for_osdmap, SPDK_RPC_RUNTIME)
