/* The hosts that were refused lately: who, from where and why. Anybody can add to this list, so its size is fixed. */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/nvmf_spec.h"

/* Starts zeroed, since it is compared whole. What the host did not get to say stays empty. */
struct attempt {
    char reason[24];
    char subsystem_nqn[SPDK_NVMF_NQN_MAX_LEN + 1], host_nqn[SPDK_NVMF_NQN_MAX_LEN + 1];
    char host_address[INET6_ADDRSTRLEN], address[INET6_ADDRSTRLEN], port[8];
};

/* For a field of an attempt. `text` is cut to fit, and need not end within that length. */
#define attempt_set(field, text) snprintf(field, sizeof(field), "%.*s", (int)sizeof(field) - 1, text)

/* Any thread. */
void refused_note(const struct attempt *attempt);
