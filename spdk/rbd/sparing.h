/*
 * Deallocation on an encrypted image. librbd frees nothing there: it writes encrypted zeros over the whole range, holes
 * included. This writes them only over blocks that hold something else.
 */
#pragma once

#include "rbd/image.h"
#include "rbd/request.h"

/* The most data that one call has in hand. */
#define SPARING_PIECE_BYTES (8 << 20)
/* What the thread of each call counts as, so that they stay few. */
#define SPARING_THREAD_BYTES (1 << 20)

/* Not for Write Zeroes: another reader of the image, such as dm-crypt, would decrypt a hole to noise. */
static inline bool sparing_applies(const struct rbd_image *image, const struct rbd_request *request)
{
    return request->deallocates && image->spec.encryption.count;
}

/* Does the beginning of the range, shortens the request's `length` to that, and calls its `done`. */
void deallocate_sparingly(struct rbd_image *image, struct rbd_request *request);
