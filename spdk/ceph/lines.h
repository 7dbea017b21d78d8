/* The ancestors that librbd has opened for a clone. rbd/flattens.h says why we meddle with them. */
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

/* These take an rbd_image_t and block briefly. They do nothing with other libraries than the target was built for. */

/* Makes librbd ask the OSDs for every object of each ancestor that is a clone itself. */
void ceph_distrust_ancestors_maps(void *handle);

/* Finds the `index`th of the ancestors that have a grandparent. */
bool ceph_find_late_ancestor(void *handle, unsigned index, struct generation *found);

/* librbd then inherits nothing through that ancestor. */
void ceph_cut_line_above(void *handle, const struct generation *flattened);

#ifdef __cplusplus
}
#endif
