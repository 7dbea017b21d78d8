/* As many sealed frames as one system call can take, kept until the socket has taken them all. */
#pragma once

#include "msgr/frame.h"

struct batch;

struct batch *batch_create(void);
void batch_destroy(struct batch *batch);

/* False once the batch should be sent before more is added. */
bool batch_has_room(const struct batch *batch);

/* Seals the frame. False, and the batch is of no further use, without memory or if its data is in over 500 pieces. */
bool batch_add(struct batch *batch, struct frame_stream *stream, const struct frame *frame);

/* What is left to send: no vectors if the batch is empty. */
struct iovec *batch_unsent(struct batch *batch, int *count);

/* Notes that these bytes were sent, and returns how many frames that has finished. */
unsigned batch_advance(struct batch *batch, size_t bytes);
