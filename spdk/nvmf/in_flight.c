/*
 * Counts the commands that the target has taken and not answered, and says what the oldest wait for. It walks SPDK's
 * own lists when it is asked, so a command pays nothing for it.
 */
#include "nvmf/in_flight.h"

#include "spdk/string.h"
#include "spdk/tree.h"

#include "bdev/lane.h"
#include "nvmf/demand.h"
#include "nvmf/host_text.h"
#include "rbd/lease.h"
#include "util/clock.h"

/* A command that Ceph has had for this long is not explained by anything that others wait for. */
#define LONG_IN_CEPH_MS 1000

enum grouping {
    BY_NAMESPACE,
    BY_HOST,
    BY_OSD,
    GROUPINGS
};

struct command {
    uint64_t age_ms;
    const char *waits_for;
    int32_t osd; /* -1 if it is not known */
    char bdev[64], host_nqn[SPDK_NVMF_NQN_MAX_LEN + 1];
};

struct row {
    uint64_t key, count;
    struct command oldest;
    RB_ENTRY(row) node;
};

struct walk {
    struct spdk_jsonrpc_request *request;
    enum grouping by;
    uint32_t age_ms;
    char nqn[SPDK_NVMF_NQN_MAX_LEN + 1]; /* empty for all subsystems */
    RB_HEAD(rows, row) rows;
};

static int compare_rows(const struct row *one, const struct row *other)
{
    return (one->key > other->key) - (one->key < other->key);
}

RB_GENERATE_STATIC(rows, row, node, compare_rows);

static bool is_long_in_ceph(struct rbd_bdev *rbd)
{
    return lanes_have_command_from_before(rbd, coarse_now_ms() - LONG_IN_CEPH_MS);
}

/* NULL unless a full pool or a QoS limit holds back commands like this one. */
static const char *shortage(struct rbd_bdev *rbd, const struct spdk_nvme_cmd *cmd, uint64_t now)
{
    bool reads = cmd->opc == SPDK_NVME_OPC_READ || cmd->opc == SPDK_NVME_OPC_COMPARE;

    if (!reads && rbd->admission.room.waiting > 0)
        return "room";
    if (limits_are_reached(&rbd->admission.limits, reads ? DIRECTION_READ : DIRECTION_WRITE, now) &&
        !is_long_in_ceph(rbd))
        return "limit";
    return NULL;
}

static const char *other_cause(struct rbd_bdev *rbd)
{
    if (is_long_in_ceph(rbd))
        return "ceph";
    if (rbd->admission.holds > 0)
        return "takeover";
    return lease_is_valid() ? "ceph" : "lease";
}

static struct row *row_for(struct walk *walk, uint64_t key)
{
    struct row wanted, *row;

    wanted.key = key;
    if ((row = RB_FIND(rows, &walk->rows, &wanted)))
        return row;
    if ((row = calloc(1, sizeof(*row)))) {
        row->key = key;
        RB_INSERT(rows, &walk->rows, row);
    }
    return row;
}

static int count_command(struct walk *walk, const struct spdk_nvmf_request *req, uint64_t now_tsc, uint64_t now)
{
    static const enum account_kind KEYS[GROUPINGS] = {[BY_HOST] = ACCOUNT_HOST, [BY_OSD] = ACCOUNT_OSD};
    struct rbd_bdev *rbd = demand_bdev_of(req);

    if (!rbd)
        return 0;
    uint64_t age_ms = (now_tsc - spdk_min(in_flight_since_tsc(req), now_tsc)) / (spdk_get_ticks_hz() / 1000);
    const char *lacking = shortage(rbd, &req->cmd->nvme_cmd, now);
    if (age_ms < walk->age_ms && !lacking)
        return 0;
    struct share_user user = demand_user_of(req, rbd);
    struct row *row = row_for(walk, walk->by == BY_NAMESPACE ? (uintptr_t)rbd : user.accounts[KEYS[walk->by]]);
    if (!row)
        return -ENOMEM;
    if (row->count++ == 0 || age_ms > row->oldest.age_ms) {
        row->oldest = (struct command){age_ms, lacking ?: other_cause(rbd), user.accounts[ACCOUNT_OSD] - 1};
        snprintf(row->oldest.bdev, sizeof(row->oldest.bdev), "%s", rbd->spec.name);
        snprintf(row->oldest.host_nqn, sizeof(row->oldest.host_nqn), "%s", req->qpair->ctrlr->hostnqn);
    }
    return 0;
}

static int count_reactor(struct walk *walk, struct spdk_nvmf_poll_group *group)
{
    uint64_t now_tsc = spdk_get_ticks(), now = now_ns();
    const struct spdk_nvmf_qpair *qpair;
    const struct spdk_nvmf_request *req;

    TAILQ_FOREACH (qpair, &group->qpairs, link) {
        if (qpair->qid == 0 || TAILQ_EMPTY(&qpair->outstanding) || !qpair->ctrlr)
            continue;
        if (walk->nqn[0] && strcmp(walk->nqn, qpair->ctrlr->subsys->subnqn) != 0)
            continue;
        TAILQ_FOREACH (req, &qpair->outstanding, link) {
            int rc = count_command(walk, req, now_tsc, now);

            if (rc < 0)
                return rc;
        }
    }
    return 0;
}

static void visit_reactor(struct spdk_io_channel_iter *iterator)
{
    struct spdk_nvmf_poll_group *group = spdk_io_channel_get_ctx(spdk_io_channel_iter_get_channel(iterator));

    spdk_for_each_channel_continue(iterator, count_reactor(spdk_io_channel_iter_get_ctx(iterator), group));
}

static void write_rows(struct walk *walk)
{
    struct spdk_json_write_ctx *w = spdk_jsonrpc_begin_result(walk->request);
    struct row *row;

    spdk_json_write_array_begin(w);
    RB_FOREACH (row, rows, &walk->rows) {
        spdk_json_write_object_begin(w);
        spdk_json_write_named_uint64(w, "commands", row->count);
        spdk_json_write_named_uint64(w, "age_ms", row->oldest.age_ms);
        spdk_json_write_named_string(w, "waits_for", row->oldest.waits_for);
        spdk_json_write_named_int32(w, "osd", row->oldest.osd);
        spdk_json_write_named_string(w, "bdev_name", row->oldest.bdev);
        spdk_json_write_name(w, "host_nqn");
        write_host_text(w, row->oldest.host_nqn);
        spdk_json_write_object_end(w);
    }
    spdk_json_write_array_end(w);
    spdk_jsonrpc_end_result(walk->request, w);
}

static void walked(struct spdk_io_channel_iter *iterator, int status)
{
    struct walk *walk = spdk_io_channel_iter_get_ctx(iterator);
    struct row *row;

    if (status < 0)
        rpc_fail(walk->request, status, "Cannot count the commands: %s", spdk_strerror(-status));
    else
        write_rows(walk);
    while ((row = RB_MIN(rows, &walk->rows))) {
        RB_REMOVE(rows, &walk->rows, row);
        free(row);
    }
    free(walk);
}

static int decode_grouping(const struct spdk_json_val *value, void *out)
{
    static const char *const NAMES[GROUPINGS] = {"namespace", "host", "osd"};

    for (enum grouping by = 0; by < GROUPINGS; by++) {
        if (spdk_json_strequal(value, NAMES[by])) {
            *(enum grouping *)out = by;
            return 0;
        }
    }
    return -EINVAL;
}

static int decode_nqn(const struct spdk_json_val *value, void *out)
{
    if (value->type != SPDK_JSON_VAL_STRING || value->len > SPDK_NVMF_NQN_MAX_LEN)
        return -EINVAL;
    memcpy(out, value->start, value->len);
    return 0;
}

/* Leaves out commands that are younger than `age_ms`, unless they wait for room or for a limit. */
static void rpc_get_in_flight(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    static const struct spdk_json_object_decoder decoders[] = {
        RPC_REQUIRED(struct walk, by, decode_grouping),
        RPC_OPTIONAL(struct walk, age_ms, spdk_json_decode_uint32),
        RPC_OPTIONAL(struct walk, nqn, decode_nqn),
    };
    struct walk asked = {request}, *walk;

    if (!rpc_decode(request, params, decoders, &asked) || !(walk = rpc_alloc(request, sizeof(*walk))))
        return;
    *walk = asked;
    spdk_for_each_channel(spdk_nvmf_get_first_tgt(), visit_reactor, walk, walked);
}
SPDK_RPC_REGISTER("gateway_get_in_flight", rpc_get_in_flight, SPDK_RPC_RUNTIME)
