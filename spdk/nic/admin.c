/* What SPDK's NVMe front end would not tell the host of a disk. */
#include "admin/smart.h"
#include "nic/disk.h"

static int identify(struct spdk_nvmf_request *req)
{
    struct spdk_nvme_cmd *cmd = &req->cmd->nvme_cmd;
    struct spdk_nvmf_ns *ns = nvmf_ctrlr_get_ns(req->qpair->ctrlr, cmd->nsid);
    struct spdk_nvme_ns_data data = {0};

    if (!ns || !disk_is_read_only(ns->bdev) || req->iovcnt == 0 || req->length < SPDK_NVME_IDENTIFY_BUFLEN)
        return LEAVE_TO_SPDK;
    if (cmd->cdw10_bits.identify.cns == SPDK_NVME_IDENTIFY_NS_IOCS_INDEPENDENT)
        return answer_independent_namespace(req, true);
    if (cmd->cdw10_bits.identify.cns != SPDK_NVME_IDENTIFY_NS)
        return LEAVE_TO_SPDK;
    spdk_nvmf_ctrlr_identify_ns(req->qpair->ctrlr, cmd, &req->rsp->nvme_cpl, &data);
    data.nsattr.cwp = true;
    return answer_with_data(req, &data, sizeof(data));
}

static __attribute__((constructor)) void install(void)
{
    spdk_nvmf_set_custom_admin_cmd_hdlr(SPDK_NVME_OPC_IDENTIFY, identify);
    spdk_nvmf_set_custom_admin_cmd_hdlr(SPDK_NVME_OPC_GET_LOG_PAGE, smart_get_log_page);
    spdk_nvmf_set_custom_admin_cmd_hdlr(SPDK_NVME_OPC_GET_FEATURES, smart_get_features);
}
