/* Tells admission when changes that are under way may have lost their host, so that reads wait for them. */
#pragma once

#include "nvmf/subsystem.h"

static inline bool changes_data(const struct spdk_nvmf_request *req)
{
    uint8_t opcode = req->cmd->nvme_cmd.opc;

    return opcode == SPDK_NVME_OPC_WRITE || opcode == SPDK_NVME_OPC_WRITE_ZEROES ||
           opcode == SPDK_NVME_OPC_DATASET_MANAGEMENT || opcode == SPDK_NVME_OPC_COPY;
}

/* On the queue's reactor, for the I/O queue of a host that has gone or may have. */
void orphan_changes_of(struct spdk_nvmf_qpair *qpair);
