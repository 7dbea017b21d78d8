/*
 * A snapshot taken with --skip-quiesce is announced only when it is complete. Until then librbd's writes already
 * miss it while direct ones still land in it, so a later write could be in the snapshot and an earlier one not.
 * Hence no change made by librbd is acknowledged under a grant without a look at librbd's list of snapshots.
 * That look can block, so it has a thread of its own, which takes the requests in batches.
 */
#include "direct/gate.h"

#include "bdev/lease.h"

static pthread_mutex_t g_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t g_work = PTHREAD_COND_INITIALIZER;
static struct rbd_io_queue g_waiting = STAILQ_HEAD_INITIALIZER(g_waiting);
static bool g_started;

static bool has_snapshot_after(rbd_image_t handle, uint64_t id)
{
    rbd_snap_info_t few[16], *snapshots = few, *many = NULL;
    int room = SPDK_COUNTOF(few), count = exit_if_fenced(rbd_snap_list(handle, snapshots, &room));

    if (count == -ERANGE && (snapshots = many = calloc(room, sizeof(*many))))
        count = rbd_snap_list(handle, snapshots, &room);
    bool found = count < 0;
    for (int i = 0; i < count; i++)
        found |= snapshots[i].id > id;
    if (count >= 0)
        rbd_snap_list_end(snapshots);
    free(many);
    return found;
}

static void check_batch(struct rbd_io_queue *batch, uint64_t round)
{
    struct rbd_io *io, *next;

    STAILQ_FOREACH_SAFE (io, batch, direct.link, next) {
        struct rbd_image *image = io->lane->image;
        struct direct_gate *gate = &image->direct;

        /* After a header change librbd would first read the header again, and the grant is void anyway. */
        if (gate->snapshot_round != round && gate->readable_at == gate->header_changes) {
            uint64_t granted = gate->granted_snapshot;

            if (has_snapshot_after(image->handle, granted))
                gate_disturb(image);
        }
        gate->snapshot_round = round;
        gate_complete_when_drained(io);
    }
}

static void *check_forever(void *unused)
{
    pthread_setname_np(pthread_self(), "snapshot-check");
    for (uint64_t round = 1;; round++) {
        struct rbd_io_queue batch = STAILQ_HEAD_INITIALIZER(batch);

        pthread_mutex_lock(&g_lock);
        while (STAILQ_EMPTY(&g_waiting))
            pthread_cond_wait(&g_work, &g_lock);
        STAILQ_CONCAT(&batch, &g_waiting);
        pthread_mutex_unlock(&g_lock);
        check_batch(&batch, round);
    }
    return NULL;
}

bool start_snapshot_checks(void)
{
    pthread_t thread;

    pthread_mutex_lock(&g_lock);
    bool started = g_started = g_started || pthread_create(&thread, NULL, check_forever, NULL) == 0;
    pthread_mutex_unlock(&g_lock);
    return started;
}

void direct_post_completion(struct rbd_io *io)
{
    if (!io->lane->image->direct.may_be_writing || spdk_bdev_io_from_ctx(io)->type == SPDK_BDEV_IO_TYPE_READ) {
        mailbox_post(io->lane->reactor->completions, &io->completion);
        return;
    }
    pthread_mutex_lock(&g_lock);
    STAILQ_INSERT_TAIL(&g_waiting, io, direct.link);
    pthread_mutex_unlock(&g_lock);
    pthread_cond_signal(&g_work);
}
