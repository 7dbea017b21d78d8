/* The ancestors that librbd has opened for a clone. rbd/line.h says why we meddle with them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GENERATION_NAME_BYTES 256

/* An image at a snapshot, or at its head. */
struct generation {
    int64_t pool;
    char namespace_name[GENERATION_NAME_BYTES], id[GENERATION_NAME_BYTES];
    uint64_t snapshot;
};

/* One step of a line, as librbd has it. */
struct ceph_link {
    struct generation child, parent;
    bool is_migration; /* the parent is its source */
    bool lacks_keys;   /* librbd has opened an encrypted parent anew, and would take its ciphertext for data */
};

enum ceph_verdict {
    CEPH_LINK_HOLDS,
    CEPH_LINK_CUT,    /* the child inherits nothing any more */
    CEPH_LINK_REOPEN, /* the headers have another line */
};

/* Both are called only while the image is open. */
struct ceph_line_keeper {
    int (*judge)(void *context, const struct ceph_link *link); /* may block; a verdict, or -errno but not -ENOENT */
    void (*mended)(void *context); /* before any read fails for that, or goes without a parent that was lost */
    void *context;
};

/* These take an rbd_image_t. They do nothing with other libraries than the target was built for. */

/*
 * Once for a handle, before its first request. From now on each of librbd's reads of the parent ends only when all
 * links have been judged afterwards. If one does not hold, the line is mended and the read fails with ESTALE. A single
 * link is judged only if it lacks keys. The caller must send a change again that fails so: the journal will not replay
 * it.
 *
 * If a refresh loses the parent, new requests fail until one has opened it. Of those under way, changes fail with
 * ESTALE, and the caller must repeat the reads.
 */
void ceph_guard_line(void *handle, const struct ceph_line_keeper *keeper);

/* Blocks. Judges and mends the line now, and returns what a read would. */
int ceph_check_line(void *handle);

#ifdef __cplusplus
}
#endif
