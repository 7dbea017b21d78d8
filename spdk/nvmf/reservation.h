/* A namespace's reservations, kept in its image's metadata so that they follow it from gateway to gateway. */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/nvmf.h"

#include <stdatomic.h>

#include "bdev/rbd_bdev.h"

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

/* A bdev's extension. */
struct reservations {
    atomic_bool in_force; /* until it is set, intake.c holds commands back */
    pthread_mutex_t store_lock;
    _Atomic uint64_t tenure;          /* rises with each withdrawal */
    struct reservation_record stored; /* the app thread's */
    struct reservation_record loaded; /* the takeover's */
};

static inline struct reservations *reservations_of(const struct rbd_bdev *rbd)
{
    return rbd->extension;
}

bool reservations_let_read(const struct reservation_record *record, const struct spdk_uuid *host);

/* reservation_store.c. These block. */
int reservations_load(struct rbd_bdev *rbd, struct reservation_record *record, struct job *job);
int reservations_store(struct rbd_bdev *rbd, const struct reservation_record *record);
