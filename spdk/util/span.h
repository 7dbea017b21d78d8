/* A cursor over scattered buffers. */
#pragma once

#include <stdint.h>
#include <string.h>
#include <sys/uio.h>

/* `length` bytes of an I/O vector, from `offset` bytes after the start of `iov`. */
struct span {
    const struct iovec *iov;
    size_t offset, length;
};

/* Takes the next contiguous piece, of at most `limit` bytes, off a span that is not empty. */
static inline struct iovec span_take(struct span *span, size_t limit)
{
    while (span->offset >= span->iov->iov_len)
        span->offset -= span->iov++->iov_len;
    struct iovec piece = {(uint8_t *)span->iov->iov_base + span->offset, span->iov->iov_len - span->offset};
    if (piece.iov_len > span->length)
        piece.iov_len = span->length;
    if (piece.iov_len > limit)
        piece.iov_len = limit;
    span->offset += piece.iov_len;
    span->length -= piece.iov_len;
    return piece;
}

static inline void span_zero(struct span span)
{
    while (span.length) {
        struct iovec piece = span_take(&span, SIZE_MAX);

        memset(piece.iov_base, 0, piece.iov_len);
    }
}

/* Fills the next `length` bytes of the span, and takes them off it. */
static inline void span_scatter(struct span *span, const uint8_t *from, size_t length)
{
    for (struct iovec piece; length; from += piece.iov_len, length -= piece.iov_len) {
        piece = span_take(span, length);
        memcpy(piece.iov_base, from, piece.iov_len);
    }
}

/* Copies the next `length` bytes of the span out, and takes them off it. */
static inline void span_gather(struct span *span, uint8_t *to, size_t length)
{
    for (struct iovec piece; length; to += piece.iov_len, length -= piece.iov_len) {
        piece = span_take(span, length);
        memcpy(to, piece.iov_base, piece.iov_len);
    }
}
