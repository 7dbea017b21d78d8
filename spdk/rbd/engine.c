/* Carries a request out through librbd, in one step or several. */
#include "rbd/engine.h"

#include "spdk/likely.h"
#include "spdk/string.h"
#include "spdk/util.h"

#include "rbd/fenced.h"
#include "rbd/line.h"
#include "rbd/presence.h"
#include "rbd/request_job.h"
#include "rbd/sparing.h"
#include "util/span.h"

/* No request is finer than this, so neither is its share of a missing object. */
#define SECTOR_BYTES 512
/* librbd writes the zeros out for anything finer. */
#define HOLE_BYTES (64 * 1024)

struct progress {
    struct rbd_image *image;
    enum {
        STEP_MAIN,
        STEP_COPY_UP,
        STEP_WRITE_COPY,
        STEP_FLUSH
    } step, flushed_step;
    unsigned attempts;
    unsigned mends; /* of its image's line, when the last step but a flush began */
    ssize_t step_result;
    struct iovec scratch; /* what a compare or a copy has read */
    uint64_t sent_bytes;  /* of those, by a copy's writes */
    /* The request's, while its source is being checked. */
    void (*done)(struct rbd_request *request);
};

_Static_assert(sizeof(struct progress) <= ENGINE_STATE_BYTES, "it is kept in the request");

static void start_step(struct rbd_request *request);

static struct progress *progress_of(struct rbd_request *request)
{
    return (struct progress *)request->engine_state;
}

static bool step_reads(struct rbd_request *request)
{
    return progress_of(request)->step == STEP_MAIN &&
           (request->operation == RBD_READ || request->operation == RBD_COMPARE || request->operation == RBD_COPY);
}

static struct rbd_image *image_of_step(struct rbd_request *request)
{
    return request->source && step_reads(request) ? request->source : progress_of(request)->image;
}

static bool matches(const uint8_t *bytes, struct span expected)
{
    while (expected.length) {
        struct iovec piece = span_take(&expected, SIZE_MAX);

        if (memcmp(bytes, piece.iov_base, piece.iov_len) != 0)
            return false;
        bytes += piece.iov_len;
    }
    return true;
}

static bool has_zero_sector(struct span data)
{
    static const uint8_t ZEROS[SECTOR_BYTES];

    for (; data.length; data.offset += SECTOR_BYTES, data.length -= SECTOR_BYTES) {
        while (data.offset >= data.iov->iov_len)
            data.offset -= data.iov++->iov_len;
        if (matches(ZEROS, (struct span){data.iov, data.offset, SECTOR_BYTES}))
            return true;
    }
    return false;
}

static void conclude(struct rbd_request *request, int result)
{
    struct progress *progress = progress_of(request);

    if (progress->step == STEP_WRITE_COPY && rbd_found_no_room(result))
        request->copied = progress->scratch.iov_base;
    else
        free(progress->scratch.iov_base);
    request->result = result;
    /* Only a plain write is sure to have been through an OSD. */
    request->needs_lease = request->operation != RBD_WRITE || result < 0;
    request->done(request);
}

static void go_on_to(struct rbd_request *request, typeof(progress_of(request)->step) step)
{
    progress_of(request)->step = step;
    start_step(request);
}

static void source_checked(struct rbd_request *request)
{
    request->done = progress_of(request)->done;
    if (request->result < 0)
        conclude(request, request->result);
    else
        go_on_to(request, STEP_WRITE_COPY);
}

static void check_source(struct rbd_request *request)
{
    progress_of(request)->done = request->done;
    request->done = source_checked;
    rbd_request_run_job(request->source, request, request->check_source);
}

static void read_done(struct rbd_request *request)
{
    struct progress *progress = progress_of(request);

    /* A read comes back short only from beyond the end of an image that has shrunk. */
    if ((uint64_t)progress->step_result != request->length)
        return conclude(request, -ERANGE);
    if (request->source)
        return check_source(request);
    if (request->operation == RBD_COPY)
        return go_on_to(request, STEP_WRITE_COPY);
    bool differs = request->operation == RBD_COMPARE &&
                   !matches(progress->scratch.iov_base, (struct span){request->expected.iovs, 0, request->length});
    conclude(request, differs ? -EILSEQ : 0);
}

/* Sends a step again if it may have failed for a line that no longer held: see line.h. */
static bool repeat_if_stale(struct rbd_request *request)
{
    struct progress *progress = progress_of(request);
    /* A cache reports a write's failure to whoever flushes next. It never holds a compare-and-write. */
    bool flushes_write = progress->step == STEP_FLUSH && request->operation != RBD_COMPARE_AND_WRITE;
    /* Where librbd has lost the parent, it reads zeros. */
    bool has_only_read = step_reads(request) || progress->step_result == -EILSEQ;
    bool is_in_doubt = (flushes_write || has_only_read) && progress->mends != image_of_step(request)->line.mends;

    if (spdk_likely(progress->step_result != -ESTALE && !is_in_doubt))
        return false;
    if (++progress->attempts == MAX_LINE_ATTEMPTS) {
        progress->step_result = -EIO;
        return false;
    }
    if (flushes_write)
        progress->step = progress->flushed_step;
    progress->sent_bytes = 0; /* a copy begins again with its first write */
    start_step(request);
    return true;
}

static void step_done(struct letter *letter)
{
    struct rbd_request *request = SPDK_CONTAINEROF(letter, struct rbd_request, letter);
    struct progress *progress = progress_of(request);

    if (repeat_if_stale(request))
        return;
    if (spdk_unlikely(progress->step_result < 0))
        conclude(request, progress->step_result);
    else if (step_reads(request))
        read_done(request);
    else if (spdk_unlikely(progress->step == STEP_WRITE_COPY) && progress->sent_bytes < request->length)
        start_step(request);
    else if (spdk_unlikely(progress->image->cache_forced) && progress->step != STEP_FLUSH)
        go_on_to(request, STEP_FLUSH);
    else
        conclude(request, 0);
}

/*
 * librbd does not say where its zeros came from, nor whether a clone's data is its parent's, which it reads in place of
 * a missing object. A miscompare may be with either too.
 */
static bool may_stem_from_absence(struct rbd_request *request)
{
    struct progress *progress = progress_of(request);
    const struct iovec *read = request->operation == RBD_READ ? request->data.iovs : &progress->scratch;

    if (step_reads(request) && (uint64_t)progress->step_result == request->length)
        return image_of_step(request)->is_clone || has_zero_sector((struct span){read, 0, request->length});
    return progress->step_result == -EILSEQ;
}

static void check_pools(rados_completion_t unused, void *arg)
{
    struct rbd_request *request = arg;

    if (!presence_check_pools(image_of_step(request)))
        request->needs_presence = true;
    mailbox_post(request->home, &request->letter);
}

/*
 * librados fails a request for a deleted pool while it holds the lock of its OSD map, and librbd calls us from there.
 * A flush with nothing to wait for is a way to be called again on the same thread, as soon as that call has returned.
 */
static void check_pools_next(struct rbd_request *request)
{
    rados_completion_t completion;

    rados_aio_create_completion2(request, check_pools, &completion);
    rados_aio_flush_async(image_of_step(request)->pool, completion);
    rados_aio_release(completion);
}

/* On a thread of librbd's, which calls only once the messenger has let go of a write's buffers. */
static void on_completion(rbd_completion_t completion, void *arg)
{
    struct rbd_request *request = arg;
    struct progress *progress = progress_of(request);

    progress->step_result = exit_if_fenced(rbd_aio_get_return_value(completion));
    rbd_aio_release(completion);
    if (spdk_unlikely(progress->step == STEP_COPY_UP) && progress->step_result == -EILSEQ)
        progress->step_result = 0;
    request->needs_presence |= may_stem_from_absence(request);
    /* For a deleted pool, librbd reports zeros, a write's success or EPERM, depending on its release. */
    if (request->needs_presence || rbd_changes_data(request->operation) || progress->step_result < 0)
        check_pools_next(request);
    else
        mailbox_post(request->home, &request->letter);
}

static int read_into_scratch(struct rbd_request *request, uint64_t offset, rbd_completion_t completion)
{
    struct progress *progress = progress_of(request);

    if (!progress->scratch.iov_base)
        progress->scratch = (struct iovec){malloc(request->length), request->length};
    if (!progress->scratch.iov_base)
        return -ENOMEM;
    return rbd_aio_read(image_of_step(request)->io_handle, offset, request->length, progress->scratch.iov_base,
                        completion);
}

/* Returns where a copy's bytes from `at` on stop being zeros, or stop being anything else. */
static uint64_t end_of_run(struct rbd_request *request, uint64_t at, bool zeros)
{
    const char *data = progress_of(request)->scratch.iov_base;

    while (at < request->length) {
        uint64_t length = spdk_min(HOLE_BYTES - (request->offset + at) % HOLE_BYTES, request->length - at);

        if (spdk_mem_all_zero(data + at, length) != zeros)
            break;
        at += length;
    }
    return at;
}

static int write_next_run(struct rbd_request *request, rbd_image_t image, rbd_completion_t completion)
{
    struct progress *progress = progress_of(request);
    uint64_t at = progress->sent_bytes, zeros_end = request->source ? end_of_run(request, at, true) : at;

    if (zeros_end > at) {
        progress->sent_bytes = zeros_end;
        return rbd_aio_write_zeroes(image, request->offset + at, zeros_end - at, completion, 0, 0);
    }
    progress->sent_bytes = request->source ? end_of_run(request, at, false) : request->length;
    return rbd_aio_write(image, request->offset + at, progress->sent_bytes - at,
                         (char *)progress->scratch.iov_base + at, completion);
}

/*
 * On a clone with snapshots, librbd copies an object up in one call and writes to it in a second, without waiting in
 * between. Should a full OSD refuse the first and have room for the second, the parent's data would be lost. Only a
 * compare-and-write waits for its copy-up, and this one changes nothing, whether or not it matches.
 */
static int copy_up(rbd_image_t image, uint64_t offset, rbd_completion_t completion)
{
    static const char UNLIKELY[SECTOR_BYTES] = "copy up";

    return rbd_aio_compare_and_write(image, offset, SECTOR_BYTES, UNLIKELY, UNLIKELY, completion, NULL, 0);
}

static int call_librbd(struct rbd_request *request, rbd_completion_t completion)
{
    struct progress *progress = progress_of(request);
    rbd_image_t image = progress->image->io_handle;
    struct rbd_buffers data = request->data, expected = request->expected;
    uint64_t offset = request->offset;

    if (progress->step == STEP_COPY_UP)
        return copy_up(image, request->copy_up_at, completion);
    if (progress->step == STEP_FLUSH)
        return rbd_aio_flush(image, completion);
    if (progress->step == STEP_WRITE_COPY)
        return write_next_run(request, image, completion);
    switch (request->operation) {
    case RBD_READ:
        return rbd_aio_readv(image, data.iovs, data.count, offset, completion);
    case RBD_WRITE:
        return rbd_aio_writev(image, data.iovs, data.count, offset, completion);
    case RBD_ZERO: /* not rbd_aio_discard(), which skips small pieces: we promise zeros */
        return rbd_aio_write_zeroes(image, offset, request->length, completion, 0, 0);
    case RBD_COMPARE_AND_WRITE:
        return rbd_aio_compare_and_writev(image, offset, expected.iovs, expected.count, data.iovs, data.count,
                                          completion, NULL, 0);
    case RBD_COMPARE:
        return read_into_scratch(request, offset, completion);
    case RBD_COPY:
        return read_into_scratch(request, request->source_offset, completion);
    case RBD_SURVEY:
        break;
    }
    return -ENOTSUP;
}

static void start_step(struct rbd_request *request)
{
    struct progress *progress = progress_of(request);
    rbd_completion_t completion;

    if (progress->step != STEP_FLUSH && progress->sent_bytes == 0) {
        progress->flushed_step = progress->step;
        progress->mends = image_of_step(request)->line.mends;
    }
    request->letter.deliver = step_done;
    rbd_aio_create_completion(request, on_completion, &completion);
    int rc = call_librbd(request, completion);
    if (spdk_unlikely(rc < 0)) {
        rbd_aio_release(completion);
        progress->step_result = rc;
        mailbox_post(request->home, &request->letter);
    }
}

static enum reason submit(void *image, struct rbd_request *request)
{
    struct progress *progress = progress_of(request);

    *progress = (struct progress){image, request->copy_up_at == NO_COPY_UP ? STEP_MAIN : STEP_COPY_UP};
    if (spdk_unlikely(request->copied != NULL) && progress->step == STEP_MAIN) {
        progress->step = STEP_WRITE_COPY;
        progress->scratch.iov_base = request->copied;
        request->copied = NULL;
    }
    if (spdk_unlikely(sparing_applies(image, request)))
        deallocate_sparingly(image, request);
    else
        start_step(request);
    return REASON_NONE;
}

static void recall(void *image)
{
    /* librbd has every request at once, and cannot give one back. */
}

const struct rbd_engine LIBRBD_ENGINE = {submit, recall};
