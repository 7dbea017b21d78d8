/* The engine that takes every request. Its context is the struct rbd_image. */
#pragma once

#include "rbd/request.h"

extern const struct rbd_engine LIBRBD_ENGINE;
