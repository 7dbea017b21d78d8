#include "spdk/stdinc.h"
#include "spdk/log.h"

/* SPDK refers to this log flag, and defines it in the RBD module that we replace. */
SPDK_LOG_REGISTER_COMPONENT(reservation)
