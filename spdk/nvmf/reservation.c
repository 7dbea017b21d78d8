/* Keeps SPDK's reservation state equal to the stored one: each change is stored before hosts learn of it. */
#include "nvmf/reservation.h"

#include "nvmf/subsystem.h"

#include <nvmf/nvmf_reservation.h>

#include "spdk/log.h"
#include "spdk/string.h"

#include "bdev/serve.h"

static void capture(const struct spdk_nvmf_ns *ns, struct reservation_record *record)
{
    const struct spdk_nvmf_registrant *registrant;

    *record = (struct reservation_record){
        .generation = ns->gen, .type = ns->rtype, .ptpl = ns->ptpl_activated, .bdev = ns->bdev->uuid};
    if (ns->rtype && ns->holder) {
        record->key = ns->holder->rkey;
        record->holder = ns->holder->hostid;
    }
    TAILQ_FOREACH (registrant, &ns->registrants, link)
        record->registrants.all[record->registrants.count++] =
            (struct registrant){registrant->rkey, registrant->hostid};
}

static void restore(struct spdk_nvmf_ns *ns, const struct reservation_record *record)
{
    nvmf_ns_reservation_clear_all_registrants(ns);
    ns->holder = NULL;
    for (size_t i = 0; i < record->registrants.count; i++) {
        struct spdk_nvmf_registrant *registrant = calloc(1, sizeof(*registrant));

        /* Serving without it could admit a host that the others have fenced. */
        if (!registrant)
            abort();
        registrant->hostid = record->registrants.all[i].host;
        registrant->rkey = record->registrants.all[i].key;
        TAILQ_INSERT_TAIL(&ns->registrants, registrant, link);
        /* Where all registrants hold the reservation, the record may name none. */
        if (record->type && (!ns->holder || spdk_uuid_compare(&registrant->hostid, &record->holder) == 0))
            ns->holder = registrant;
    }
    ns->rtype = record->type;
    ns->crkey = record->key;
    ns->ptpl_activated = record->ptpl;
    ns->gen = record->generation;
}

bool reservations_let_read(const struct reservation_record *record, const struct spdk_uuid *host)
{
    if (record->type == SPDK_NVME_RESERVE_EXCLUSIVE_ACCESS)
        return spdk_uuid_compare(&record->holder, host) == 0;
    for (size_t i = 0; i < record->registrants.count; i++) {
        if (spdk_uuid_compare(&record->registrants.all[i].host, host) == 0)
            return true;
    }
    return record->type != SPDK_NVME_RESERVE_EXCLUSIVE_ACCESS_REG_ONLY &&
           record->type != SPDK_NVME_RESERVE_EXCLUSIVE_ACCESS_ALL_REGS;
}

static void namespace_added(struct spdk_nvmf_ns *ns)
{
    struct rbd_bdev *rbd = rbd_bdev_of(ns->bdev);

    if (rbd)
        restore(ns, &reservations_of(rbd)->stored);
}

static struct spdk_nvmf_ns *find_namespace(const struct rbd_bdev *rbd)
{
    struct spdk_nvmf_tgt *target = spdk_nvmf_get_first_tgt();
    struct spdk_nvmf_subsystem *subsystem = target ? spdk_nvmf_subsystem_get_first(target) : NULL;

    for (; subsystem; subsystem = spdk_nvmf_subsystem_get_next(subsystem)) {
        for (uint32_t i = 0; i < subsystem->max_nsid; i++) {
            if (subsystem->ns[i] && subsystem->ns[i]->bdev == &rbd->bdev)
                return subsystem->ns[i];
        }
    }
    return NULL;
}

/* Holds values and no pointer to the namespace, which could be removed meanwhile. */
struct enforcement {
    struct rbd_bdev *rbd;
    uint32_t subsystem_id, nsid;
    struct spdk_nvmf_subsystem_pg_ns_info state;
    struct job *job;
    void (*done)(struct job *job);
};

static void enforce_on_reactor(struct spdk_io_channel_iter *iterator)
{
    struct enforcement *enforcement = spdk_io_channel_iter_get_ctx(iterator);
    struct spdk_nvmf_poll_group *group = spdk_io_channel_get_ctx(spdk_io_channel_iter_get_channel(iterator));
    struct spdk_nvmf_subsystem_poll_group *subsystem = &group->sgroups[enforcement->subsystem_id];
    struct spdk_nvmf_subsystem_pg_ns_info *ns =
        enforcement->nsid <= subsystem->num_ns ? &subsystem->ns_info[enforcement->nsid - 1] : NULL;

    if (ns && spdk_uuid_compare(&ns->uuid, &enforcement->rbd->spec.uuid) == 0) {
        ns->crkey = enforcement->state.crkey;
        ns->rtype = enforcement->state.rtype;
        ns->holder_id = enforcement->state.holder_id;
        memcpy(ns->reg_hostid, enforcement->state.reg_hostid, sizeof(ns->reg_hostid));
    }
    spdk_for_each_channel_continue(iterator, 0);
}

static void enforced(struct spdk_io_channel_iter *iterator, int status)
{
    struct enforcement *enforcement = spdk_io_channel_iter_get_ctx(iterator);

    reservations_of(enforcement->rbd)->in_force = true;
    enforcement->done(enforcement->job);
    free(enforcement);
}

static int load(struct rbd_bdev *rbd, struct job *job)
{
    return reservations_load(rbd, &reservations_of(rbd)->loaded, job);
}

static void enforce(struct rbd_bdev *rbd, struct job *job, void (*done)(struct job *job))
{
    struct reservations *reservations = reservations_of(rbd);
    const struct reservation_record *record = &reservations->loaded;
    /* Nearly every image has none, and finding its namespace is a search. */
    bool changed = memcmp(record, &reservations->stored, sizeof(*record)) != 0;
    struct spdk_nvmf_ns *ns = changed ? find_namespace(rbd) : NULL;
    struct enforcement *enforcement = ns ? malloc(sizeof(*enforcement)) : NULL;

    if (ns && !enforcement) {
        job->rc = job_fail(job, -ENOMEM, "Cannot apply the reservations");
        return done(job);
    }
    memcpy(&reservations->stored, record, sizeof(*record));
    if (!ns) {
        reservations->in_force = true;
        return done(job);
    }
    restore(ns, record);
    *enforcement = (struct enforcement){rbd, ns->subsystem->id, ns->nsid, .job = job, .done = done};
    nvmf_subsystem_poll_group_update_ns_reservation(ns, &enforcement->state);
    spdk_for_each_channel(ns->subsystem->tgt, enforce_on_reactor, enforcement, enforced);
}

/* No store begins after this. */
static void suspend(struct rbd_bdev *rbd)
{
    reservations_of(rbd)->in_force = false;
    reservations_of(rbd)->tenure++;
}

static void await_stores(struct rbd_bdev *rbd)
{
    pthread_mutex_lock(&reservations_of(rbd)->store_lock);
    pthread_mutex_unlock(&reservations_of(rbd)->store_lock);
}

/* The host's command is outstanding throughout, which keeps the namespace and its image alive. */
struct change {
    struct job job;
    struct spdk_nvmf_ns *ns;
    struct spdk_nvmf_request *req;
    uint64_t tenure;
    struct reservation_record record;
};

static int store_change(struct job *job)
{
    struct change *change = SPDK_CONTAINEROF(job, struct change, job);
    struct rbd_bdev *rbd = rbd_bdev_of(change->ns->bdev);

    pthread_mutex_lock(&reservations_of(rbd)->store_lock);
    int rc = change->tenure == reservations_of(rbd)->tenure ? reservations_store(rbd, &change->record) : -ESTALE;
    pthread_mutex_unlock(&reservations_of(rbd)->store_lock);
    return rc;
}

/* ESTALE: the image was withdrawn, and the host should try its new owner. */
static void undo(struct spdk_nvmf_ns *ns, struct spdk_nvmf_request *req, int rc)
{
    struct spdk_nvme_status *status = &req->rsp->nvme_cpl.status;

    if (rc != -ESTALE)
        SPDK_ERRLOG("Cannot store the reservations of %s: %s\n", ns->bdev->name, spdk_strerror(-rc));
    status->sct = rc == -ESTALE ? SPDK_NVME_SCT_PATH : SPDK_NVME_SCT_GENERIC;
    status->sc = rc == -ESTALE ? SPDK_NVME_SC_ASYMMETRIC_ACCESS_TRANSITION : SPDK_NVME_SC_INTERNAL_DEVICE_ERROR;
    restore(ns, &reservations_of(rbd_bdev_of(ns->bdev))->stored);
}

static void change_stored(struct job *job)
{
    struct change *change = SPDK_CONTAINEROF(job, struct change, job);

    if (job->rc < 0)
        undo(change->ns, change->req, job->rc);
    else
        reservations_of(rbd_bdev_of(change->ns->bdev))->stored = change->record;
    nvmf_ns_reservation_publish(change->ns);
    free(change);
}

static void reservation_changed(struct spdk_nvmf_ns *ns, struct spdk_nvmf_request *req)
{
    struct rbd_bdev *rbd = rbd_bdev_of(ns->bdev);
    struct change *change = rbd && reservations_of(rbd)->in_force ? malloc(sizeof(*change)) : NULL;

    if (!change) {
        if (rbd)
            undo(ns, req, reservations_of(rbd)->in_force ? -ENOMEM : -ESTALE);
        return nvmf_ns_reservation_publish(ns);
    }
    *change = (struct change){{.run = store_change, .done = change_stored}, ns, req, reservations_of(rbd)->tenure};
    capture(ns, &change->record);
    change->record.epoch = reservations_of(rbd)->stored.epoch + 1;
    job_start(&change->job);
}

static bool can_persist(const struct spdk_nvmf_ns *ns)
{
    return rbd_bdev_of(ns->bdev) != NULL;
}

static void *create(void)
{
    struct reservations *reservations = calloc(1, sizeof(*reservations));

    if (reservations)
        pthread_mutex_init(&reservations->store_lock, NULL);
    return reservations;
}

static __attribute__((constructor)) void install(void)
{
    static const struct rbd_bdev_extension EXTENSION = {create, free, load, enforce, suspend, await_stores};

    g_rbd_bdev_extension = &EXTENSION;
    spdk_nvmf_set_custom_ns_reservation_ops(&(struct spdk_nvmf_ns_reservation_ops){.is_ptpl_capable = can_persist});
    g_nvmf_app_hooks.ns_added = namespace_added;
    g_nvmf_app_hooks.reservation_changed = reservation_changed;
}
