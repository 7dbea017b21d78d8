/* As many sealed frames as one system call can take, kept until the socket has taken them all. */
#pragma once

#include "msgr/frame.h"

struct batch;

struct batch *batch_create(void);
void batch_destroy(struct batch *batch);

/* False once the batch should be sent before more is added. */
bool batch_has_room(const struct batch *batch);

/*
 * Seals the frame. False, and the batch is of no further use, without memory or if its data is in over 500 pieces.
 * If `lend` is set and the data is large, that is for a zero-copy send.
 */
bool batch_add(struct batch *batch, struct frame_stream *stream, const struct frame *frame, bool lend);

/* What the next system call should send. */
struct batch_run {
    struct iovec *iovs;
    int count; /* 0 if the batch is empty */
    size_t bytes;
    bool lent; /* it is all data of the first unfinished frame, for a zero-copy send */
    bool more; /* another run follows */
};

struct batch_run batch_next_run(struct batch *batch);

/* Notes that these bytes were sent, and returns how many frames that has finished. */
unsigned batch_advance(struct batch *batch, size_t bytes);
