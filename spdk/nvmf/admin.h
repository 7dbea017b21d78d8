/* What our handlers of admin commands return. SPDK calls them first, with any buffer for the host already zeroed. */
#pragma once

#include "nvmf/subsystem.h"

#include "spdk/nvmf_cmd.h"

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
