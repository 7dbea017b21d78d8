/* A connection to Ceph that any number of images share. App thread only, unless noted. */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/queue.h"

#include <rados/librados.h>

#include "ceph/session.h"

struct rbd_client {
    char *name;
    char *user_id;
    char *config_file;
    char *address; /* NULL until connected */
    rados_t rados;
    cpu_set_t cpu_storage;
    const cpu_set_t *cpus; /* for job.cpus */
    unsigned users;
    TAILQ_ENTRY(rbd_client) link;
};

/* Takes a reference, or returns NULL if no connected client has that name. */
struct rbd_client *rbd_client_get(const char *name);
void rbd_client_put(struct rbd_client *client);

/* Blocks. The session that gives this client's direct requests their maps and tickets, or NULL and an obstacle. */
struct ceph_session *rbd_client_session(const struct rbd_client *client, const char **obstacle);
