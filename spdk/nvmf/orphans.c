#include "nvmf/orphans.h"

#include "bdev/admission.h"

void orphan_changes_of(struct spdk_nvmf_qpair *qpair)
{
    struct spdk_nvmf_request *req;

    if (!qpair->ctrlr || qpair->qid == 0)
        return;
    TAILQ_FOREACH (req, &qpair->outstanding, link) {
        struct spdk_nvmf_ns *ns = _nvmf_subsystem_get_ns(qpair->ctrlr->subsys, req->cmd->nvme_cmd.nsid);
        struct rbd_bdev *rbd = ns && changes_data(req) ? rbd_bdev_of(ns->bdev) : NULL;

        if (rbd)
            admission_orphan_changes(rbd);
    }
}

static __attribute__((constructor)) void install(void)
{
    g_nvmf_app_hooks.qpair_closing = orphan_changes_of;
}
