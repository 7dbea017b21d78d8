/* Text that a host chose, such as its NQN, in a reply to the control plane. */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/json.h"
#include "spdk/nvmf_spec.h"

/* Percent-encoded, since one NQN that is not UTF-8 would spoil the whole reply. */
static inline void write_host_text(struct spdk_json_write_ctx *writer, const char *nqn)
{
    char text[3 * SPDK_NVMF_NQN_MAX_LEN + 1], *end = text;

    for (const uint8_t *at = (const uint8_t *)nqn; *at; at++) {
        if (isascii(*at) && *at != '%')
            *end++ = *at;
        else
            end += sprintf(end, "%%%02x", *at);
    }
    spdk_json_write_string_raw(writer, text, end - text);
}
