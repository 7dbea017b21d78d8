/* The SMART log. An image has no sensor and does not wear, but tools take zeros for a frozen disk with no spare. */
#pragma once

#include "admin/answer.h"

/* Each leaves to SPDK what is not about that log or its temperature. */
int smart_get_log_page(struct spdk_nvmf_request *req);
int smart_get_features(struct spdk_nvmf_request *req);
