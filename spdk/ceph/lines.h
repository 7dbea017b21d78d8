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

/* Makes librbd ask the OSDs for every object of each ancestor that is a clone itself, and not migrating. */
void ceph_distrust_ancestors_maps(void *handle);

/* Finds the `index`th of the ancestors that have a grandparent, or were migrating when librbd opened them. */
bool ceph_find_unsettled_ancestor(void *handle, unsigned index, struct generation *found);

/* Makes librbd ask the OSDs for every object of that ancestor, and inherit through it only if it has a parent. */
void ceph_correct_ancestor(void *handle, const struct generation *which, bool has_parent);

#ifdef __cplusplus
}
#endif
