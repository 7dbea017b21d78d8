/* Between SPDK's commands and our requests: what one asks for, and what the host is told. */
#pragma once

#include "bdev/lane.h"

#define NVME_SC_WRITE_PROTECTED 0x20 /* missing from SPDK's list */

bool command_is_supported(void *rbd, enum spdk_bdev_io_type type);

/* Fills in the request and the claim's ranges. Not for a flush or a reset. */
void command_parse(struct rbd_io *io);

/* The one place where 0 or -errno becomes an NVMe status. */
void command_answer(struct rbd_io *io, int result);
