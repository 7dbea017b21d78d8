/* A namespace's reservations, kept in its image's metadata so that they follow it from gateway to gateway. */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/nvmf.h"

#include <stdatomic.h>

#include "util/job.h"

struct rbd_image;

struct reservation_record {
    uint64_t epoch;      /* rises with each store */
    uint32_t generation; /* as hosts see it */
    uint32_t type;
    bool ptpl;
    uint64_t key;
    struct spdk_uuid bdev, holder;
    struct registrant_list {
        size_t count;
        struct registrant {
            uint64_t key;
            struct spdk_uuid host;
        } all[SPDK_NVMF_MAX_NUM_REGISTRANTS];
    } registrants;
};

struct reservations {
    atomic_bool in_force; /* until it is set, the gate holds commands back */
    pthread_mutex_t store_lock;
    _Atomic uint64_t tenure; /* rises with each withdrawal */
    struct reservation_record stored;
};

/* In a job, at takeover. */
int reservations_load(struct rbd_image *image, struct reservation_record *record, struct job *job);

/* App thread. Puts what was loaded in force on every reactor, then calls done(job). */
void reservations_enforce(struct rbd_image *image, const struct reservation_record *record, struct job *job,
                          void (*done)(struct job *job));

/* App thread, at withdrawal. No store begins after it. */
void reservations_suspend(struct rbd_image *image);

/* In a job, after that. Waits for a store that had begun. */
void reservations_settle(struct rbd_image *image);

/* reservation_store.c. It blocks. */
int reservations_store(struct rbd_image *image, const struct reservation_record *record);
