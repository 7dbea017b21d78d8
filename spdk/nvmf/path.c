/*
 * Commands that arrive prove nothing, since they may be old. A reaction does: we send an ANA change notice, which is
 * harmless, and a host that is still there asks for the next event.
 */
#include "nvmf/path.h"

#include "spdk/nvmf_cmd.h"

#define LEAVE_TO_SPDK (-1)
/* A host that takes no events cannot be asked. Had it closed the connection, the close would follow its data. */
#define CLOSE_WAIT_SEC 1
#define PROOF_WAIT_SEC 3

static void send_challenge(void *arg)
{
    struct spdk_nvmf_ctrlr *ctrlr = arg;
    struct path *path = path_of(ctrlr);

    path->challenge_sent = true;
    path->keep_alives = 0;
    if (path->takes_events) {
        nvmf_ctrlr_unmask_aen(ctrlr, SPDK_NVME_ASYNC_EVENT_ANA_CHANGE_MASK_BIT);
        nvmf_ctrlr_async_event_ana_change_notice(ctrlr);
    }
}

static void accept_proof(struct path *path)
{
    uint64_t challenged_tsc = path->challenged_tsc;

    if (challenged_tsc > path->alive_tsc)
        path->alive_tsc = challenged_tsc;
    path->challenged_tsc = 0;
}

bool path_await_proof(struct spdk_nvmf_ctrlr *ctrlr, uint64_t waiting_since_tsc)
{
    struct path *path = path_of(ctrlr);
    uint64_t now = spdk_get_ticks(), challenged_tsc = 0;

    /* The controller is freed by a later message to the same thread. */
    if (atomic_compare_exchange_strong(&path->challenged_tsc, &challenged_tsc, now))
        spdk_thread_send_msg(ctrlr->thread, send_challenge, ctrlr);
    if (!path->takes_events && now > waiting_since_tsc + CLOSE_WAIT_SEC * spdk_get_ticks_hz())
        path->alive_tsc = now;
    return now < waiting_since_tsc + PROOF_WAIT_SEC * spdk_get_ticks_hz();
}

static int on_event_request(struct spdk_nvmf_request *req)
{
    struct spdk_nvmf_ctrlr *ctrlr = req->qpair->ctrlr;
    struct path *path = path_of(ctrlr);

    if (!path)
        return LEAVE_TO_SPDK;
    /* While events are still queued, the host has not seen ours. */
    if (path->challenge_sent && path->takes_events && STAILQ_EMPTY(&ctrlr->async_events)) {
        path->challenge_sent = false;
        accept_proof(path);
    }
    path->takes_events = ctrlr->feat.async_event_configuration.bits.ana_change_notice;
    return LEAVE_TO_SPDK;
}

/* A host sends a keep-alive only after the one before was answered, so the second one is a reaction too. */
static int on_keep_alive(struct spdk_nvmf_request *req)
{
    struct path *path = path_of(req->qpair->ctrlr);

    if (path && path->challenge_sent && ++path->keep_alives == 2) {
        path->challenge_sent = false;
        accept_proof(path);
    }
    return LEAVE_TO_SPDK;
}

static __attribute__((constructor)) void install(void)
{
    spdk_nvmf_set_custom_admin_cmd_hdlr(SPDK_NVME_OPC_ASYNC_EVENT_REQUEST, on_event_request);
    spdk_nvmf_set_custom_admin_cmd_hdlr(SPDK_NVME_OPC_KEEP_ALIVE, on_keep_alive);
}
