/*
 * The direct engine: plain reads and writes go from the reactor to the OSD. See docs/direct-path.md.
 *
 * librbd remains the authority on the image. Reads go direct while our view of the header is current. Writes, and
 * answers that ask no OSD about the image, need a grant. Any event that could concern them voids it, from any thread.
 */
#pragma once

#include "direct/cache.h"
#include "rbd/image.h"
#include "rbd/request.h"

struct direct_image;

/* One image on one reactor. It is the engine's context. */
struct direct_lane;

extern const struct rbd_engine DIRECT_ENGINE;

/* App thread, around all else. */
void direct_init(void);
void direct_fini(void);

/*
 * In the jobs that open and close the image. NULL, with an obstacle, if the image can never go direct. `exclusive`:
 * the caller keeps the image's lock for as long as it serves it. `read_only`: the lock is never taken.
 */
struct direct_image *direct_open(struct rbd_image *image, bool exclusive, bool read_only, const char **obstacle);
void direct_close(struct direct_image *direct);

/* App thread, when the closing job has ended. */
void direct_free(struct direct_image *direct);

/* App thread. From start until some time after stop, the engine is one of the image's users. */
void direct_start(struct direct_image *direct);
void direct_stop(struct direct_image *direct);
void direct_serve(struct direct_image *direct);
void direct_withdraw(struct direct_image *direct);

/* App thread, after a withdrawal. Starts the job once the engine has stopped working with the image's lock. */
void direct_when_lock_is_unused(struct direct_image *direct, struct job *job);

/* App thread. Returns why some or all plain I/O takes librbd, or "". */
const char *direct_describe(struct direct_image *direct, bool *reads_go_direct);

/* The rest is for reactors. */
struct direct_lane *direct_lane_open(struct direct_image *direct);
void direct_lane_close(struct direct_lane *lane);

/* The primary OSD of the object at that offset, by this reactor's last map, or -1. The reactor must have a lane. */
int32_t direct_find_osd(struct direct_image *direct, uint64_t offset);

/*
 * The engine must hear of every change that librbd makes, before and after. No overlapping change may be under way
 * meanwhile. The first returns a stamp for the second.
 */
uint64_t direct_before_change(struct direct_lane *lane, const struct rbd_request *request);
void direct_after_change(struct direct_lane *lane, const struct rbd_request *request, uint64_t stamp);

/*
 * These two return false if there is nothing to wait for. Otherwise they take the request, and call its `done`:
 *  - once a change that librbd has made may be acknowledged;
 *  - after -EROFS from librbd, once they have tried for the lock, with the outcome in `result`.
 */
bool direct_await_barrier(struct direct_lane *lane, struct rbd_request *request);
bool direct_await_lock(struct direct_lane *lane, struct rbd_request *request);
