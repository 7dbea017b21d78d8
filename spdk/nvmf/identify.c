/* Corrects SPDK's identify data where it is not true of an RBD image behind a group of gateways. */
#include "nvmf/subsystem.h"

#include "spdk/nvmf_cmd.h"

#include "bdev/image.h"

#define LEAVE_TO_SPDK (-1)
#define LARGEST_BOUNDARY_BLOCKS 32768

static void identify_controller(struct spdk_nvmf_request *req)
{
    struct spdk_nvme_ctrlr_data data = {0};

    spdk_nvmf_ctrlr_identify_ctrlr(req->qpair->ctrlr, &data);
    data.vwc.present = 0;
    data.anacap.no_change_anagrpid = 0; /* namespaces move between groups while attached */
    spdk_nvmf_request_copy_from_buf(req, &data, sizeof(data));
}

static void identify_namespace(struct spdk_nvmf_request *req, const struct rbd_image *image)
{
    struct spdk_nvme_ns_data data = {0};
    uint32_t stripe_blocks = image->bdev.optimal_io_boundary;

    spdk_nvmf_ctrlr_identify_ns(req->qpair->ctrlr, &req->cmd->nvme_cmd, &req->rsp->nvme_cpl, &data);
    /* Two neighbouring blocks can lie in different objects, and so can be torn apart. */
    data.nawupf = 0;
    data.noiob = spdk_min(stripe_blocks, LARGEST_BOUNDARY_BLOCKS);
    data.nows = spdk_min(data.nows, stripe_blocks - 1);
    data.dlfeat.bits.read_value = SPDK_NVME_DEALLOC_READ_00;
    data.nsattr.cwp = image->spec.read_only;
    spdk_nvmf_request_copy_from_buf(req, &data, sizeof(data));
}

static int identify(struct spdk_nvmf_request *req)
{
    struct spdk_nvmf_ctrlr *ctrlr = req->qpair->ctrlr;
    const struct spdk_nvme_cmd *cmd = &req->cmd->nvme_cmd;
    struct spdk_nvmf_ns *ns = nvmf_ctrlr_get_ns(ctrlr, cmd->nsid);
    const struct rbd_image *image = ns ? rbd_image_of(ns->bdev) : NULL;

    if (req->iovcnt == 0 || req->length < sizeof(struct spdk_nvme_ns_data))
        return LEAVE_TO_SPDK;
    if (cmd->cdw10_bits.identify.cns == SPDK_NVME_IDENTIFY_CTRLR)
        identify_controller(req);
    else if (cmd->cdw10_bits.identify.cns == SPDK_NVME_IDENTIFY_NS && image)
        identify_namespace(req, image);
    else
        return LEAVE_TO_SPDK;
    return SPDK_NVMF_REQUEST_EXEC_STATUS_COMPLETE;
}

static __attribute__((constructor)) void install(void)
{
    spdk_nvmf_set_custom_admin_cmd_hdlr(SPDK_NVME_OPC_IDENTIFY, identify);
}
