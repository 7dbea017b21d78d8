/* What our handlers of admin commands return. SPDK calls them first, with any buffer for the host already zeroed. */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/nvmf_cmd.h"

#include <nvmf/nvmf_internal.h>

#define LEAVE_TO_SPDK (-1)

static inline int answer_invalid_field(struct spdk_nvmf_request *req)
{
    req->rsp->nvme_cpl.status =
        (struct spdk_nvme_status){.sct = SPDK_NVME_SCT_GENERIC, .sc = SPDK_NVME_SC_INVALID_FIELD, .dnr = 1};
    return SPDK_NVMF_REQUEST_EXEC_STATUS_COMPLETE;
}

static inline int answer_with_data(struct spdk_nvmf_request *req, void *data, size_t size)
{
    spdk_nvmf_request_copy_from_buf(req, data, size);
    return SPDK_NVMF_REQUEST_EXEC_STATUS_COMPLETE;
}

/* Newer versions of Linux take the read-only bit from here. */
static inline int answer_independent_namespace(struct spdk_nvmf_request *req, bool read_only)
{
    struct spdk_nvme_ns_iocs_independent_data data;

    spdk_nvmf_identify_ns_iocs_independent(req->qpair->ctrlr, &req->cmd->nvme_cmd, &req->rsp->nvme_cpl, &data);
    data.nsattr.cwp = read_only;
    return answer_with_data(req, &data, sizeof(data));
}

/* The part of the log that a Get Log Page asks for. */
static inline uint64_t log_offset(const struct spdk_nvmf_request *req)
{
    return (uint64_t)req->cmd->nvme_cmd.cdw13 << 32 | req->cmd->nvme_cmd.cdw12;
}

static inline uint64_t log_bytes(const struct spdk_nvmf_request *req)
{
    const struct spdk_nvme_cmd *cmd = &req->cmd->nvme_cmd;

    return 4 * (((uint64_t)cmd->cdw11_bits.get_log_page.numdu << 16 | cmd->cdw10_bits.get_log_page.numdl) + 1);
}
