/* The Copy command beyond SPDK's one short range of one namespace, and what Identify and the features say of it. */
#pragma once

#include "admin/answer.h"

void copy_describe_controller(struct spdk_nvme_ctrlr_data *data);
void copy_describe_namespace(struct spdk_nvme_ns_data *data, uint32_t block_size);

/* The feature Host Behavior Support. */
int copy_get_host_behavior(struct spdk_nvmf_request *req);
int copy_set_host_behavior(struct spdk_nvmf_request *req);
