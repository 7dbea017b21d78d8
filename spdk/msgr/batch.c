#include "msgr/batch.h"

#include "spdk/util.h"

#define MAX_FRAMES 128
#define MAX_IOVS 1024 /* the kernel's limit for one call */
#define FULL_IOVS 512
#define FULL_BYTES (1024 * 1024)
/* A batch is full when it has used this much room, so there is always space for one more frame of the same size. */
#define FULL_ROOM_BYTES (128 * 1024)
/* For less, pinning the pages and reading the kernel's report cost more than a copy. */
#define MIN_LENT_BYTES (128 * 1024)

struct batch {
    uint8_t *room;
    size_t room_bytes, room_used;
    size_t bytes, sent_bytes;
    unsigned frame_count, sent_frames;
    int iov_count, sent_iovs;
    size_t frame_ends[MAX_FRAMES];
    struct iovec iovs[MAX_IOVS];
    bool lent[MAX_IOVS];
};

static void empty(struct batch *batch)
{
    memset(&batch->room_used, 0, offsetof(struct batch, frame_ends) - offsetof(struct batch, room_used));
}

struct batch *batch_create(void)
{
    struct batch *batch = malloc(sizeof(*batch));

    if (batch) {
        batch->room = NULL;
        batch->room_bytes = 0;
        empty(batch);
    }
    return batch;
}

void batch_destroy(struct batch *batch)
{
    if (batch)
        free(batch->room);
    free(batch);
}

bool batch_has_room(const struct batch *batch)
{
    return batch->frame_count < MAX_FRAMES && batch->iov_count < FULL_IOVS && batch->bytes < FULL_BYTES &&
           batch->room_used < FULL_ROOM_BYTES;
}

static bool reserve(struct batch *batch, size_t bytes)
{
    if (batch->room_used + bytes <= batch->room_bytes)
        return true;
    size_t size = FULL_ROOM_BYTES + spdk_max(bytes, FULL_ROOM_BYTES);
    uint8_t *room = malloc(size);
    if (!room)
        return false;
    if (batch->room_used)
        memcpy(room, batch->room, batch->room_used);
    for (int i = 0; i < batch->iov_count; i++) {
        uintptr_t offset = (uintptr_t)batch->iovs[i].iov_base - (uintptr_t)batch->room;

        if (offset < batch->room_used)
            batch->iovs[i].iov_base = room + offset;
    }
    free(batch->room);
    batch->room = room;
    batch->room_bytes = size;
    return true;
}

static void add_piece(struct batch *batch, struct iovec piece, bool lent)
{
    batch->lent[batch->iov_count] = lent;
    batch->iovs[batch->iov_count++] = piece;
    batch->bytes += piece.iov_len;
}

/* One frame's tail and the next one's head share a vector. */
static void add_room(struct batch *batch, size_t length)
{
    struct iovec *last = batch->iov_count ? &batch->iovs[batch->iov_count - 1] : NULL;
    uint8_t *start = batch->room + batch->room_used;

    if (batch->room_used && (uint8_t *)last->iov_base + last->iov_len == start) {
        last->iov_len += length;
        batch->bytes += length;
    } else {
        add_piece(batch, (struct iovec){start, length}, false);
    }
    batch->room_used += length;
}

bool batch_add(struct batch *batch, struct frame_stream *stream, const struct frame *frame, bool lend)
{
    assert(batch_has_room(batch) && batch->sent_bytes == 0);
    if (!reserve(batch, frame_room(stream, frame)))
        return false;
    struct sealed_frame sealed = stream->codec->seal(stream, frame, batch->room + batch->room_used);
    bool lent = lend && sealed.data.length >= MIN_LENT_BYTES;
    add_room(batch, sealed.head_bytes);
    while (sealed.data.length) {
        if (batch->iov_count == MAX_IOVS - 1)
            return false;
        add_piece(batch, span_take(&sealed.data, SIZE_MAX), lent);
    }
    add_room(batch, sealed.tail_bytes);
    batch->frame_ends[batch->frame_count++] = batch->bytes;
    return true;
}

struct batch_run batch_next_run(struct batch *batch)
{
    int left = batch->iov_count - batch->sent_iovs;
    const bool *lent = batch->lent + batch->sent_iovs;
    struct batch_run run = {batch->iovs + batch->sent_iovs, .lent = left && lent[0]};

    for (; run.count < left && lent[run.count] == run.lent; run.count++)
        run.bytes += run.iovs[run.count].iov_len;
    run.more = run.count < left;
    return run;
}

unsigned batch_advance(struct batch *batch, size_t bytes)
{
    unsigned before = batch->sent_frames;

    batch->sent_bytes += bytes;
    if (batch->sent_bytes == batch->bytes) {
        unsigned finished = batch->frame_count - before;

        empty(batch);
        return finished;
    }
    while (bytes >= batch->iovs[batch->sent_iovs].iov_len)
        bytes -= batch->iovs[batch->sent_iovs++].iov_len;
    struct iovec *partial = &batch->iovs[batch->sent_iovs];
    *partial = (struct iovec){(uint8_t *)partial->iov_base + bytes, partial->iov_len - bytes};
    while (batch->frame_ends[batch->sent_frames] <= batch->sent_bytes)
        batch->sent_frames++;
    return batch->sent_frames - before;
}
