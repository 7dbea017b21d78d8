#include "rbd/sparing.h"

#include "spdk/string.h"
#include "spdk/util.h"

#include "ceph/lines.h"
#include "rbd/line.h"
#include "rbd/presence.h"
#include "rbd/request_job.h"

/* Without an object map, and for a clone, librbd asks about each object. */
#define SEARCH_BYTES (UINT64_C(1) << 30)
/* LUKS's largest sector. */
#define SECTOR_BYTES 4096
/* A withdrawal has to wait for them. */
#define MAX_WRITES 64

/* Extents come in rising order, and an error is the way to stop the search. */
static int note_extent(uint64_t offset, size_t length, int exists, void *first_offset)
{
    uint64_t *first = first_offset;

    if (!exists)
        return 0;
    *first = spdk_min(*first, offset);
    return -ECANCELED;
}

/*
 * Lowers `*first` to where the range may begin to hold data. A clone's object map is not used: librbd would then keep
 * the image locked while it waits for the parent's objects. A snapshot would block the thread that has to deliver those
 * answers, and with it every image of the client, for good.
 */
static int find_data(const struct rbd_image *image, uint64_t offset, uint64_t end, uint64_t *first)
{
    int rc = rbd_diff_iterate2(image->handle, NULL, offset, end - offset, true, !image->is_clone, note_extent, first);

    return rc == -ECANCELED && *first < end ? 0 : rc;
}

/* Returns where the sectors from `at` on stop being all zeros, or stop being anything else. */
static size_t end_of_run(const uint8_t *data, size_t length, size_t at, bool zeros)
{
    while (at < length && spdk_mem_all_zero(data + at, spdk_min(SECTOR_BYTES, length - at)) == zeros)
        at += SECTOR_BYTES;
    return spdk_min(at, length);
}

/* Lowers `*end` if it stops early. */
static int zero_what_is_not(rbd_image_t image, uint64_t offset, uint64_t *end)
{
    size_t length = *end - offset, at = 0;
    uint8_t *data = malloc(length);

    if (!data)
        return -ENOMEM;
    ssize_t rc = rbd_read(image, offset, length, (char *)data);
    if (rc >= 0 && (size_t)rc != length)
        rc = -ERANGE;
    for (int writes = 0; rc >= 0 && at < length && writes < MAX_WRITES; writes++) {
        size_t start = end_of_run(data, length, at, true);

        at = end_of_run(data, length, start, false);
        if (start < at)
            rc = rbd_write_zeroes(image, offset + start, at - start, 0, 0);
    }
    if (rc >= 0)
        *end = offset + at;
    free(data);
    return spdk_min(rc, 0);
}

/* Lowers `*end` if it stops early. */
static int try_piece(struct rbd_image *image, uint64_t offset, uint64_t *end)
{
    uint64_t first = *end;
    /* The search goes past the guard of the line. */
    int rc = find_data(image, offset, *end, &first) ?: ceph_check_line(image->handle);

    if (rc == 0 && first < *end) {
        first = spdk_max(first, offset);
        *end = spdk_min(*end, first - first % SPARING_PIECE_BYTES + SPARING_PIECE_BYTES);
        rc = zero_what_is_not(image->handle, first, end);
    }
    return rc == 0 && image->cache_forced ? rbd_flush(image->handle) : rc;
}

static int deallocate_piece(struct rbd_image *image, struct rbd_request *request)
{
    uint64_t end = request->offset + spdk_min(request->length, SEARCH_BYTES);
    int rc = -ESTALE;

    for (int attempts = 0; rc == -ESTALE && attempts < MAX_LINE_ATTEMPTS; attempts++) {
        unsigned mends = image->line.mends;

        rc = try_piece(image, request->offset, &end);
        if (mends != image->line.mends)
            rc = -ESTALE;
    }
    presence_check_pools(image);
    request->length = end - request->offset;
    return rc;
}

void deallocate_sparingly(struct rbd_image *image, struct rbd_request *request)
{
    /* A hole may be known from the object map alone, or be all that is left of the image. */
    request->needs_lease = request->needs_presence = true;
    rbd_request_run_job(image, request, deallocate_piece);
}
