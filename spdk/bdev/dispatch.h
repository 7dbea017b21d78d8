/* The only place that picks an engine for a request, or falls back from one to the other. */
#pragma once

#include "bdev/lane.h"

/* Calls `done` with 0 or -errno, on this reactor, once nothing that was sent for the command can still take effect. */
void dispatch(struct rbd_io *io, void (*done)(struct rbd_io *io, int result));

/* Takes back from the engines what they have not passed on. */
void dispatch_recall(struct lane *lane);
