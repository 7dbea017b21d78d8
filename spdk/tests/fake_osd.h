/* Writes what an OSD would send. The caller takes it from `output`, and empties that by setting `length` to 0. */
#pragma once

#include "osd/message.h"

struct fake_osd {
    struct frame_stream stream;
    size_t length;
    uint8_t output[4 * 1024 * 1024];
};

/* Forgets the last connection. The stream is then in CRC mode. */
void fake_osd_reset(struct fake_osd *osd);
void fake_osd_enter_secure_mode(struct fake_osd *osd);

void fake_osd_put_banner(struct fake_osd *osd);
void fake_osd_put_frame(struct fake_osd *osd, const struct frame *frame);

/* In place of a mode: it requires a feature that no client has, of the messenger or of Ceph. */
enum {
    NEEDS_MESSENGER_FEATURE = 100,
    NEEDS_CEPH_FEATURE
};

/* Its whole side of a handshake. With mode 0 it refuses. */
void fake_osd_put_greeting(struct fake_osd *osd, uint32_t mode);

void fake_osd_put_message(struct fake_osd *osd, uint16_t type, uint64_t tid, struct iovec front, struct iovec data);
void fake_osd_put_reply(struct fake_osd *osd, uint64_t tid, const struct osd_reply *reply, struct iovec data);
