/* Holds an I/O command back until it is safe to check it against the reservations. Admission comes after that. */
#include "nvmf/subsystem.h"

#include "spdk/likely.h"

#include "bdev/admission.h"
#include "bdev/room.h"
#include "nvmf/demand.h"
#include "nvmf/in_flight.h"
#include "nvmf/pacing.h"
#include "nvmf/reservation.h"
#include "nvmf/stale.h"
#include "nvmf/stand_in.h"
#include "rbd/lease.h"

#define PROCEED (-1)
#define RETRY_PERIOD_US 200

/* A poll group never leaves its reactor, so a thread-local list is the group's own. */
static __thread TAILQ_HEAD(parked, spdk_bdev_io_wait_entry) t_parked;
static __thread struct spdk_poller *t_retry_poller;

static int refuse(struct spdk_nvmf_request *req, int type, int code)
{
    req->rsp->nvme_cpl.status.sct = type;
    req->rsp->nvme_cpl.status.sc = code;
    return SPDK_NVMF_REQUEST_EXEC_STATUS_COMPLETE;
}

static bool is_second_fused(const struct spdk_nvmf_request *req)
{
    return req->cmd->nvme_cmd.fuse == SPDK_NVME_CMD_FUSE_SECOND;
}

static void retry(struct spdk_nvmf_request *req)
{
    if (is_second_fused(req))
        req->qpair->first_fused_req = req->first_fused_req;
    if (nvmf_ctrlr_process_io_cmd(req) == SPDK_NVMF_REQUEST_EXEC_STATUS_COMPLETE)
        spdk_nvmf_request_complete(req);
}

static int retry_parked(void *unused)
{
    struct parked waiting = TAILQ_HEAD_INITIALIZER(waiting);
    struct spdk_bdev_io_wait_entry *entry, *next;

    TAILQ_CONCAT(&waiting, &t_parked, link);
    TAILQ_FOREACH_SAFE (entry, &waiting, link, next)
        retry(SPDK_CONTAINEROF(entry, struct spdk_nvmf_request, bdev_io_wait));
    if (TAILQ_EMPTY(&t_parked))
        spdk_poller_unregister(&t_retry_poller);
    return SPDK_POLLER_BUSY;
}

static int park(struct spdk_nvmf_request *req)
{
    if (!t_retry_poller) {
        TAILQ_INIT(&t_parked);
        if (!(t_retry_poller = SPDK_POLLER_REGISTER(retry_parked, NULL, RETRY_PERIOD_US)))
            return refuse(req, SPDK_NVME_SCT_PATH, SPDK_NVME_SC_INTERNAL_PATH_ERROR);
    }
    /* The pair waits together, out of the way of the queue's next command. */
    if (is_second_fused(req)) {
        req->first_fused_req = req->qpair->first_fused_req;
        req->qpair->first_fused_req = NULL;
    }
    TAILQ_INSERT_TAIL(&t_parked, &req->bdev_io_wait, link);
    return SPDK_NVMF_REQUEST_EXEC_STATUS_ASYNCHRONOUS;
}

/* Whether SPDK could answer from its copy of the reservations, which a fenced gateway must not. */
static bool depends_on_reservations(const struct spdk_nvmf_request *req, const struct spdk_nvmf_ns *ns)
{
    switch (req->cmd->nvme_cmd.opc) {
    case SPDK_NVME_OPC_RESERVATION_REGISTER:
    case SPDK_NVME_OPC_RESERVATION_ACQUIRE:
    case SPDK_NVME_OPC_RESERVATION_RELEASE:
    case SPDK_NVME_OPC_RESERVATION_REPORT:
        return true;
    default:
        return req->qpair->group->sgroups[ns->subsystem->id].ns_info[ns->nsid - 1].rtype != 0;
    }
}

static int take_in(struct spdk_nvmf_request *req, struct spdk_nvmf_ns *ns)
{
    struct rbd_bdev *rbd = rbd_bdev_of(ns->bdev);

    pacing_note_command(req);
    in_flight_note_intake(req);
    if (spdk_unlikely(!rbd && stand_in_of(ns->bdev) && depends_on_reservations(req, ns)))
        return refuse(req, SPDK_NVME_SCT_PATH, SPDK_NVME_SC_ASYMMETRIC_ACCESS_TRANSITION);
    /* The first of a fused pair does nothing until the second arrives. */
    if (!rbd || req->cmd->nvme_cmd.fuse == SPDK_NVME_CMD_FUSE_FIRST)
        return PROCEED;
    if (spdk_unlikely(!spdk_nvmf_qpair_is_active(req->qpair)))
        return refuse(req, SPDK_NVME_SCT_GENERIC, SPDK_NVME_SC_ABORTED_SQ_DELETION);
    /* A withdrawal ends every command that was waiting here, even if the image is served again by its turn. */
    if (spdk_unlikely(!rbd->admission.serving || demand_waited_before(req, rbd->admission.withdrawn_ns))) {
        rbd_bdev_count(rbd, REASON_WITHDRAWN);
        return refuse(req, SPDK_NVME_SCT_PATH, SPDK_NVME_SC_ASYMMETRIC_ACCESS_TRANSITION);
    }
    if (spdk_unlikely(!demand_may_take_requests(req, retry)))
        return SPDK_NVMF_REQUEST_EXEC_STATUS_ASYNCHRONOUS;
    enum staleness staleness = stale_check(req, ns, demand_waited_before(req, UINT64_MAX));
    if (spdk_unlikely(staleness == STALE_YES)) {
        rbd_bdev_count(rbd, REASON_STALE_WRITE);
        return refuse(req, SPDK_NVME_SCT_PATH, SPDK_NVME_SC_INTERNAL_PATH_ERROR);
    }
    if (spdk_unlikely(staleness == STALE_PERHAPS || !reservations_of(rbd)->in_force))
        return park(req);
    if (spdk_unlikely(depends_on_reservations(req, ns)) && !lease_is_valid())
        return park(req);
    if (spdk_unlikely(req->cmd->nvme_cmd.opc == SPDK_NVME_OPC_RESERVATION_ACQUIRE)) {
        req->hook_ctx = rbd;
        room_note_acquire(rbd, 1);
    } else if (req->cmd->nvme_cmd.opc == SPDK_NVME_OPC_READ) {
        req->hook_ctx = rbd;
    }
    return PROCEED;
}

/* For the commands whose `hook_ctx` is set. */
static void request_completed(struct spdk_nvmf_request *req)
{
    /* By now no reactor takes in a write from a host that was preempted, and such a host is as good as gone. */
    if (req->cmd->nvme_cmd.opc == SPDK_NVME_OPC_RESERVATION_ACQUIRE) {
        admission_orphan_changes(req->hook_ctx);
        room_note_acquire(req->hook_ctx, -1);
    } else if (req->cmd->nvme_cmd.opc == SPDK_NVME_OPC_READ) {
        pacing_note_read_done(req);
    }
    req->hook_ctx = NULL;
}

static __attribute__((constructor)) void install(void)
{
    g_nvmf_app_hooks.io_intake = take_in;
    g_nvmf_app_hooks.request_completed = request_completed;
}
