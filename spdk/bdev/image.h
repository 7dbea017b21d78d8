/* An RBD image as an SPDK block device. It belongs to the app thread; reactors read only the fields so marked. */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/bdev_module.h"

#include <rbd/librbd.h>
#include <stdatomic.h>

#include "bdev/client.h"
#include "nvmf/reservation.h"
#include "direct/direct.h"
#include "util/job.h"

#define POOL_BY_NAME UINT64_MAX
#define MAX_ENCRYPTION_LAYERS 16
#define LATENCY_FIRST_BOUND_US 64 /* each further bound is twice the one before */
#define LATENCY_BUCKETS 18

struct rbd_encryption {
    size_t count;
    struct rbd_encryption_layer {
        rbd_encryption_format_t format;
        char *passphrase;
    } layers[MAX_ENCRYPTION_LAYERS];
};

struct rbd_image_spec {
    char *name, *cluster_name, *pool_name, *namespace_name, *rbd_name;
    uint64_t pool_id; /* with image_id, these choose the image, and its names serve only in messages */
    char *image_id;
    struct spdk_uuid uuid;
    uint32_t block_size;
    bool read_only, auto_resize, direct;
    bool exclusive;                   /* keep the lock for as long as the image is served, whoever asks for it */
    struct rbd_encryption encryption; /* the passphrases are wiped once the image is open */
};

struct rbd_counters {
    uint64_t librbd_ios, direct_ios;
    uint64_t read_latency[LATENCY_BUCKETS], write_latency[LATENCY_BUCKETS];
};

struct rbd_lane;

struct rbd_image {
    struct spdk_bdev bdev;

    /* Fixed once open. */
    struct rbd_image_spec spec;
    struct rbd_client *client;
    rados_ioctx_t pool;
    rbd_image_t handle;
    char header_object[80];
    uint64_t stripe_unit;
    bool cache_forced; /* by the pool's or the image's metadata, which beat the client's options */

    /* The gate, read by reactors. */
    atomic_bool serving;
    atomic_bool faulty;
    atomic_uint holds;
    _Atomic uint64_t size_bytes; /* in Ceph, which is less than the bdev's after a shrink */

    struct reservations reservations;

    struct direct_gate direct;

    char error[256];
    uint64_t watch;
    struct letter header_changed;
    atomic_bool header_change_posted;
    struct job header_job;
    bool reading_header, header_stale;
    unsigned users;
    bool closing;
    struct job close_job;

    /* Guarded by a lock in io.c. */
    LIST_HEAD(, rbd_lane) lanes;
    struct rbd_counters retired_counters;
};

extern struct spdk_bdev_module g_rbd_module;

/* NULL if the bdev is NULL or not one of ours. */
struct rbd_image *rbd_image_of(struct spdk_bdev *bdev);

/* An image stays open while it has users. */
void rbd_image_get(struct rbd_image *image);
void rbd_image_put(struct rbd_image *image);

/* The calls below answer `request` when they finish. Creation takes over the strings in the spec. */
void rbd_image_create(struct rbd_image_spec *spec, struct spdk_jsonrpc_request *request);
void rbd_image_refresh(struct rbd_image *image, bool grow, struct spdk_jsonrpc_request *request);
void rbd_image_serve(struct rbd_image *image, struct spdk_json_val *fenced, struct spdk_jsonrpc_request *request);
void rbd_image_withdraw(struct rbd_image *image, struct spdk_jsonrpc_request *request);

void rbd_image_spec_free(struct rbd_image_spec *spec);
void rbd_image_write_info(struct rbd_image *image, struct spdk_json_write_ctx *w);

/* open.c: these block, so they belong in a job. Opening leaves nothing behind when it fails. */
int rbd_image_open(struct rbd_image *image, struct job *job, rbd_update_callback_t on_header_change);
void rbd_image_close(struct rbd_image *image);
