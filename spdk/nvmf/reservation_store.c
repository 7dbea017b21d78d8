/*
 * The stored form is upstream's: JSON under the image metadata key reservation_key. An image that is exported twice has
 * only one such key, so each namespace also keeps a copy under a key with its UUID. Both are written straight to the
 * header: librbd would take the image's lock and wait for every watcher, a frozen gateway included.
 */
#include "nvmf/reservation.h"

#include "spdk/log.h"

#include "rbd/fenced.h"
#include "util/rpc.h"

#define SHARED_KEY "metadata_reservation_key"
#define OWN_KEY_PREFIX "metadata_nvmeof_reservation_"
#define OWN_KEY_SIZE (sizeof(OWN_KEY_PREFIX) + SPDK_UUID_STRING_LEN)
#define FORMAT_VERSION 1
#define MAX_TEXT 4096
#define MAX_JSON_VALUES 256

struct text {
    size_t length;
    char bytes[MAX_TEXT];
};

static void format_own_key(const struct rbd_bdev *rbd, char key[OWN_KEY_SIZE])
{
    spdk_uuid_fmt_lower(stpcpy(key, OWN_KEY_PREFIX), SPDK_UUID_STRING_LEN, &rbd->spec.uuid);
}

static struct spdk_uuid cluster_id(const struct rbd_bdev *rbd)
{
    char text[SPDK_UUID_STRING_LEN + 1] = "";
    struct spdk_uuid id = {0};

    rados_cluster_fsid(rbd->image.client->rados, text, sizeof(text));
    spdk_uuid_parse(&id, text);
    return id;
}

static int append(void *arg, const void *data, size_t size)
{
    struct text *text = arg;

    if (size > sizeof(text->bytes) - text->length)
        return -1;
    memcpy(text->bytes + text->length, data, size);
    text->length += size;
    return 0;
}

static int encode(const struct reservation_record *record, const struct spdk_uuid *cluster, struct text *text)
{
    struct spdk_json_write_ctx *w = spdk_json_write_begin(append, text, 0);

    if (!w)
        return -ENOMEM;
    spdk_json_write_object_begin(w);
    spdk_json_write_named_uint64(w, "version", FORMAT_VERSION);
    spdk_json_write_named_uint64(w, "epoch", record->epoch);
    spdk_json_write_named_uuid(w, "cluster_id", cluster);
    spdk_json_write_named_bool(w, "ptpl", record->ptpl);
    spdk_json_write_named_uint32(w, "rtype", record->type);
    spdk_json_write_named_uint64(w, "crkey", record->key);
    spdk_json_write_named_uuid(w, "bdev_uuid", &record->bdev);
    if (spdk_uuid_is_null(&record->holder))
        spdk_json_write_named_string(w, "holder_uuid", "");
    else
        spdk_json_write_named_uuid(w, "holder_uuid", &record->holder);
    spdk_json_write_named_array_begin(w, "registrants");
    for (size_t i = 0; i < record->registrants.count; i++) {
        spdk_json_write_object_begin(w);
        spdk_json_write_named_uint64(w, "rkey", record->registrants.all[i].key);
        spdk_json_write_named_uuid(w, "host_uuid", &record->registrants.all[i].host);
        spdk_json_write_object_end(w);
    }
    spdk_json_write_array_end(w);
    spdk_json_write_named_uint32(w, "generation", record->generation);
    spdk_json_write_object_end(w);
    return spdk_json_write_end(w) == 0 ? 0 : -E2BIG;
}

int reservations_store(struct rbd_bdev *rbd, const struct reservation_record *record)
{
    struct spdk_uuid cluster = cluster_id(rbd);
    struct text text = {0};
    char own_key[OWN_KEY_SIZE];
    int rc = encode(record, &cluster, &text);

    if (rc < 0)
        return rc;
    format_own_key(rbd, own_key);
    rados_write_op_t op = rados_create_write_op();
    rados_write_op_assert_exists(op);
    rados_write_op_omap_set(op, (const char *[]){SHARED_KEY, own_key}, (const char *[]){text.bytes, text.bytes},
                            (size_t[]){text.length, text.length}, 2);
    /* A cluster of hosts must be able to fence a member even when the pool is full. */
    rc = rados_write_op_operate(op, rbd->image.pool, rbd->image.header_object, NULL, LIBRADOS_OPERATION_FULL_FORCE);
    rados_release_write_op(op);
    return exit_if_fenced(rc);
}

struct stored {
    struct spdk_uuid cluster;
    struct reservation_record record;
};

static int decode_holder(const struct spdk_json_val *value, void *out)
{
    return spdk_json_strequal(value, "") ? 0 : spdk_json_decode_uuid(value, out);
}

static int decode_registrant(const struct spdk_json_val *value, void *out)
{
    static const struct spdk_json_object_decoder decoders[] = {
        {"rkey", offsetof(struct registrant, key), spdk_json_decode_uint64},
        {"host_uuid", offsetof(struct registrant, host), spdk_json_decode_uuid},
    };

    return spdk_json_decode_object_relaxed(value, decoders, SPDK_COUNTOF(decoders), out);
}

static int decode_registrants(const struct spdk_json_val *value, void *out)
{
    struct registrant_list *list = out;

    return spdk_json_decode_array(value, decode_registrant, list->all, SPDK_COUNTOF(list->all), &list->count,
                                  sizeof(list->all[0]));
}

static bool has_holder(const struct reservation_record *record)
{
    for (size_t i = 0; i < record->registrants.count; i++) {
        if (record->type >= SPDK_NVME_RESERVE_WRITE_EXCLUSIVE_ALL_REGS ||
            spdk_uuid_compare(&record->registrants.all[i].host, &record->holder) == 0)
            return true;
    }
    return false;
}

static bool decode(const char *bytes, size_t length, struct stored *stored)
{
    static const struct spdk_json_object_decoder decoders[] = {
        {"epoch", offsetof(struct stored, record.epoch), spdk_json_decode_uint64, true},
        {"generation", offsetof(struct stored, record.generation), spdk_json_decode_uint32, true},
        {"cluster_id", offsetof(struct stored, cluster), spdk_json_decode_uuid, true},
        {"ptpl", offsetof(struct stored, record.ptpl), spdk_json_decode_bool, true},
        {"rtype", offsetof(struct stored, record.type), spdk_json_decode_uint32, true},
        {"crkey", offsetof(struct stored, record.key), spdk_json_decode_uint64, true},
        {"bdev_uuid", offsetof(struct stored, record.bdev), spdk_json_decode_uuid},
        {"holder_uuid", offsetof(struct stored, record.holder), decode_holder, true},
        {"registrants", offsetof(struct stored, record.registrants), decode_registrants},
    };
    struct spdk_json_val values[MAX_JSON_VALUES];
    char text[MAX_TEXT];

    if (length > sizeof(text))
        return false;
    memcpy(text, bytes, length);
    ssize_t count = spdk_json_parse(text, length, values, MAX_JSON_VALUES, NULL, SPDK_JSON_PARSE_FLAG_DECODE_IN_PLACE);
    return count > 0 && count <= MAX_JSON_VALUES &&
           spdk_json_decode_object_relaxed(values, decoders, SPDK_COUNTOF(decoders), stored) == 0 &&
           stored->record.type <= SPDK_NVME_RESERVE_EXCLUSIVE_ACCESS_ALL_REGS &&
           (stored->record.type == 0 || has_holder(&stored->record));
}

/* Clones, copies and mirrors inherit metadata, so a record may be another namespace's or another cluster's. */
static bool is_ours(const struct rbd_bdev *rbd, const struct stored *stored)
{
    struct spdk_uuid cluster = cluster_id(rbd);

    return spdk_uuid_compare(&stored->record.bdev, &rbd->spec.uuid) == 0 &&
           spdk_uuid_compare(&stored->cluster, &cluster) == 0;
}

static void choose_record(struct rbd_bdev *rbd, rados_omap_iter_t entries, struct reservation_record *record)
{
    struct reservation_record latest = {0};
    char *key, *value;
    size_t length;

    /* The shared key comes second. It wins, since upstream may have written it, and its removal clears everything. */
    while (rados_omap_get_next(entries, &key, &value, &length) == 0 && key) {
        struct stored stored = {0};

        if (!value || !decode(value, length, &stored)) {
            SPDK_WARNLOG("Ignoring the unreadable %s of image %s\n", key, rbd->image.spec.rbd_name);
        } else if (is_ours(rbd, &stored)) {
            /* Without PTPL, upstream stores registrations but not what follows. It never stores a generation. */
            bool complete = stored.record.ptpl || stored.record.generation;

            latest = complete ? stored.record : (struct reservation_record){0};
        }
        if (strcmp(key, SHARED_KEY) == 0)
            *record = latest;
    }
}

int reservations_load(struct rbd_bdev *rbd, struct reservation_record *record, struct job *job)
{
    rados_read_op_t op = rados_create_read_op();
    rados_omap_iter_t entries;
    char own_key[OWN_KEY_SIZE];

    *record = (struct reservation_record){0};
    format_own_key(rbd, own_key);
    rados_read_op_omap_get_vals_by_keys(op, (const char *[]){own_key, SHARED_KEY}, 2, &entries, NULL);
    int rc = exit_if_fenced(rados_read_op_operate(op, rbd->image.pool, rbd->image.header_object, 0));
    if (rc >= 0)
        choose_record(rbd, entries, record);
    rados_omap_get_end(entries);
    rados_release_read_op(op);
    return rc < 0 ? job_fail(job, rc, "Cannot read the reservations of image %s", rbd->image.spec.rbd_name) : 0;
}
