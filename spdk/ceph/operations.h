/* The operations that librbd runs for other clients while it has an image's lock. restarts.h says why we meddle. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

/* Any thread but a reactor. Takes an rbd_image_t, and does nothing with other libraries than the target was built for.
 */
void ceph_forget_cancelled_operations(void *handle);

#ifdef __cplusplus
}
#endif
