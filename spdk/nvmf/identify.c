/* Corrects SPDK's identify data where it is not true of an RBD image behind a group of gateways. */
#include "admin/answer.h"
#include "bdev/rbd_bdev.h"
#include "nvmf/copy.h"
#include "nvmf/stand_in.h"

#define LARGEST_BOUNDARY_BLOCKS 32768

static int identify_controller(struct spdk_nvmf_request *req)
{
    struct spdk_nvme_ctrlr_data data = {0};

    spdk_nvmf_ctrlr_identify_ctrlr(req->qpair->ctrlr, &data);
    copy_describe_controller(&data);
    data.vwc.present = 0;
    data.anacap.no_change_anagrpid = 0; /* namespaces move between groups while attached */
    if (req->qpair->transport->ops->type == SPDK_NVME_TRANSPORT_TCP) {
        data.sgls.keyed_sgl = 0;
        data.sgls.transport_sgl = 1;
    }
    return answer_with_data(req, &data, sizeof(data));
}

static int identify_namespace(struct spdk_nvmf_request *req, const struct spdk_bdev *bdev, bool read_only)
{
    struct spdk_nvme_ns_data data = {0};
    const struct rbd_bdev *rbd = rbd_bdev_of(bdev); /* NULL for a stand-in */
    uint32_t stripe_blocks = bdev->optimal_io_boundary;

    spdk_nvmf_ctrlr_identify_ns(req->qpair->ctrlr, &req->cmd->nvme_cmd, &req->rsp->nvme_cpl, &data);
    copy_describe_namespace(&data, bdev->blocklen);
    /* Two neighbouring blocks can lie in different objects, and so can be torn apart. */
    data.nawupf = 0;
    data.noiob = spdk_min(stripe_blocks, LARGEST_BOUNDARY_BLOCKS);
    data.nows = spdk_min(data.nows, stripe_blocks - 1);
    /* librbd may decrypt a hole to noise once its object exists. */
    bool zeros = rbd && !rbd->image.spec.encryption.count;
    data.dlfeat.bits.read_value = zeros ? SPDK_NVME_DEALLOC_READ_00 : SPDK_NVME_DEALLOC_NOT_REPORTED;
    data.nsattr.cwp = read_only;
    /* SPDK has set the capacity here, or 0 on a path that is inaccessible. */
    data.nuse -= spdk_min(data.nuse, rbd ? rbd->usage.unused_bytes / bdev->blocklen : 0);
    data.nsfeat.thin_prov = 1;
    return answer_with_data(req, &data, sizeof(data));
}

static int identify(struct spdk_nvmf_request *req)
{
    const struct spdk_nvme_cmd *cmd = &req->cmd->nvme_cmd;
    struct spdk_nvmf_ns *ns = nvmf_ctrlr_get_ns(req->qpair->ctrlr, cmd->nsid);
    const struct rbd_bdev *rbd = ns ? rbd_bdev_of(ns->bdev) : NULL;
    const struct stand_in *stand_in = ns ? stand_in_of(ns->bdev) : NULL;
    bool read_only = rbd ? rbd->spec.read_only : stand_in && stand_in->read_only;

    if (req->iovcnt == 0 || req->length < SPDK_NVME_IDENTIFY_BUFLEN)
        return LEAVE_TO_SPDK;
    switch (cmd->cdw10_bits.identify.cns) {
    case SPDK_NVME_IDENTIFY_CTRLR:
        return identify_controller(req);
    case SPDK_NVME_IDENTIFY_NS:
        return rbd || stand_in ? identify_namespace(req, ns->bdev, read_only) : LEAVE_TO_SPDK;
    case SPDK_NVME_IDENTIFY_NS_IOCS_INDEPENDENT:
        return rbd || stand_in ? answer_independent_namespace(req, read_only) : LEAVE_TO_SPDK;
    case SPDK_NVME_IDENTIFY_NS_IOCS:
    case SPDK_NVME_IDENTIFY_CTRLR_IOCS:
        /* SPDK would describe an image as a zoned namespace too. */
        if (cmd->cdw11_bits.identify.csi != SPDK_NVME_CSI_NVM)
            return answer_invalid_field(req);
        /* An inactive namespace is all zeros, here as in its other structures. */
        if (cmd->cdw10_bits.identify.cns == SPDK_NVME_IDENTIFY_NS_IOCS && !ns && cmd->nsid >= 1 &&
            cmd->nsid <= req->qpair->ctrlr->subsys->max_nsid)
            return SPDK_NVMF_REQUEST_EXEC_STATUS_COMPLETE;
        return LEAVE_TO_SPDK;
    default:
        return LEAVE_TO_SPDK;
    }
}

static __attribute__((constructor)) void install(void)
{
    spdk_nvmf_set_custom_admin_cmd_hdlr(SPDK_NVME_OPC_IDENTIFY, identify);
}
