/* The codec of "msgr2.1-crc" mode, in which every connection begins. */
#pragma once

#include "msgr/frame.h"

extern const struct frame_codec CRC_CODEC;
