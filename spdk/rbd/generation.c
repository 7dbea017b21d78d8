#include "rbd/generation.h"

#include "spdk/stdinc.h"

#include <rbd/librbd.h>

#include "msgr/wire.h"
#include "rbd/fenced.h"

#define VERSION_BYTES (1 + 1 + 4)
#define MIGRATION_EXECUTED 4
#define SNAPSHOT_IN_TRASH 2

/* The methods of Ceph's RBD class (src/cls/rbd/cls_rbd.cc) that are called. A head needs those before FEATURES. */
enum method {
    DATA_POOL,
    OVERLAP,
    PARENT,
    FEATURES,
    FLAGS,
    SIZE,
    PREFIX,
    PROTECTION,
    SNAPSHOT,
    STRIPING, /* from here on, they fail for an image that lacks the feature */
    MIGRATION,
    METHOD_COUNT
};

static const char *const METHOD_NAMES[METHOD_COUNT] = {
    [DATA_POOL] = "get_data_pool",  [OVERLAP] = "parent_overlap_get",
    [PARENT] = "parent_get",        [FEATURES] = "get_features",
    [FLAGS] = "get_flags",          [SIZE] = "get_size",
    [PREFIX] = "get_object_prefix", [PROTECTION] = "get_protection_status",
    [SNAPSHOT] = "snapshot_get",    [STRIPING] = "get_stripe_unit_count",
    [MIGRATION] = "migration_get",
};

struct generation generation_at_head(rados_ioctx_t pool, const char *image_id)
{
    struct generation head = {rados_ioctx_get_id(pool), .snapshot = HEAD_OF_IMAGE};

    rados_ioctx_get_namespace(pool, head.namespace_name, sizeof(head.namespace_name));
    snprintf(head.id, sizeof(head.id), "%s", image_id);
    return head;
}

bool generations_are_equal(const struct generation *one, const struct generation *other)
{
    return one->pool == other->pool && one->snapshot == other->snapshot && strcmp(one->id, other->id) == 0 &&
           strcmp(one->namespace_name, other->namespace_name) == 0;
}

void generation_name_object_map(const struct generation *generation, char name[OBJECT_MAP_NAME_BYTES])
{
    int length = snprintf(name, OBJECT_MAP_NAME_BYTES, "rbd_object_map.%s", generation->id);

    if (generation->snapshot != HEAD_OF_IMAGE)
        snprintf(name + length, OBJECT_MAP_NAME_BYTES - length, ".%016" PRIx64, generation->snapshot);
}

int generation_open_pool(rados_t rados, const struct generation *generation, rados_ioctx_t *pool)
{
    int rc = rados_ioctx_create2(rados, generation->pool, pool);

    if (rc == 0)
        rados_ioctx_set_namespace(*pool, generation->namespace_name);
    return rc;
}

static void get_name(struct reader *reader, char name[GENERATION_NAME_BYTES])
{
    uint32_t length;
    const uint8_t *bytes = get_blob(reader, &length);

    snprintf(name, GENERATION_NAME_BYTES, "%.*s", bytes ? (int)length : 0, bytes ? (const char *)bytes : "");
}

static void decode_parentage(struct reader *answers, struct generation_facts *facts)
{
    int64_t data_pool = get_u64(&answers[DATA_POOL]);

    if (!answers[DATA_POOL].failed && data_pool >= 0)
        facts->data_pool = data_pool;
    facts->overlap = get_u8(&answers[OVERLAP]) ? get_u64(&answers[OVERLAP]) : 0;
    get_bytes(&answers[PARENT], VERSION_BYTES);
    facts->parent.pool = get_u64(&answers[PARENT]);
    get_name(&answers[PARENT], facts->parent.namespace_name);
    get_name(&answers[PARENT], facts->parent.id);
    facts->parent.snapshot = get_u64(&answers[PARENT]);
}

struct snapshot_info {
    bool is_in_trash;
    uint32_t child_count;
};

/* From a cls::rbd::SnapshotInfo. */
static struct snapshot_info decode_snapshot_info(struct reader *info)
{
    uint32_t length;

    get_bytes(info, VERSION_BYTES + 8 + 1 + 1); /* the id, and the version of the snapshot's namespace */
    const uint8_t *kind = get_blob(info, &length);
    bool is_in_trash = kind && get_u32(&(struct reader){kind, length}) == SNAPSHOT_IN_TRASH;
    get_blob(info, &length); /* name */
    get_bytes(info, 8 + 8);  /* size and time */
    return (struct snapshot_info){is_in_trash, get_u32(info)};
}

/* From a cls::rbd::MigrationSpec. */
static uint8_t decode_migration_state(struct reader *spec)
{
    uint32_t length;

    get_bytes(spec, VERSION_BYTES + 1 + 8); /* which side this is, and the other's pool */
    for (int names = 0; names < 3; names++)
        get_blob(spec, &length);
    get_bytes(spec, (size_t)get_u32(spec) * (8 + 8)); /* pairs of snapshots */
    get_bytes(spec, 8 + 1 + 1);                       /* overlap, and whether to flatten and to mirror */
    return get_u8(spec);
}

static void decode_snapshot(struct reader *answers, struct generation_facts *facts)
{
    facts->features = get_u64(&answers[FEATURES]);
    facts->flags = get_u64(&answers[FLAGS]);
    facts->order = get_u8(&answers[SIZE]) % 64;
    get_name(&answers[PREFIX], facts->prefix);
    facts->is_kept = get_u8(&answers[PROTECTION]) || decode_snapshot_info(&answers[SNAPSHOT]).child_count;
    facts->is_being_copied =
        facts->features & RBD_FEATURE_MIGRATING && decode_migration_state(&answers[MIGRATION]) != MIGRATION_EXECUTED;
    facts->stripe_unit = get_u64(&answers[STRIPING]) ?: UINT64_C(1) << facts->order;
    facts->stripe_count = get_u64(&answers[STRIPING]) ?: 1;
    facts->object_count = (get_u64(&answers[SIZE]) >> facts->order) + facts->stripe_count;
}

static int ask_header(rados_t rados, const struct generation *generation, rados_read_op_t op)
{
    char header[sizeof("rbd_header.") + GENERATION_NAME_BYTES];
    rados_ioctx_t pool;
    int rc = generation_open_pool(rados, generation, &pool);

    if (rc == 0) {
        snprintf(header, sizeof(header), "rbd_header.%s", generation->id);
        rc = exit_if_fenced(rados_read_op_operate(op, pool, header, 0));
        rados_ioctx_destroy(pool);
    }
    rados_release_read_op(op);
    return rc;
}

/* Those that take no snapshot ignore it. */
static void add_call(rados_read_op_t op, const struct generation *generation, enum method method, char **answer,
                     size_t *length)
{
    rados_read_op_exec(op, "rbd", METHOD_NAMES[method], (const char *)&generation->snapshot,
                       sizeof(generation->snapshot), answer, length, NULL);
}

int generation_check_snapshot(rados_t rados, const struct generation *generation)
{
    rados_read_op_t op = rados_create_read_op();
    char *answer = NULL;
    size_t length = 0;

    add_call(op, generation, SNAPSHOT, &answer, &length);
    int rc = ask_header(rados, generation, op);
    struct snapshot_info info = decode_snapshot_info(&(struct reader){(const uint8_t *)answer, length});
    rados_buffer_free(answer);
    if (rc < 0)
        return rc;
    return info.is_in_trash && info.child_count == 0 ? -ENOENT : 0;
}

int generation_read(rados_t rados, const struct generation *generation, struct generation_facts *facts)
{
    enum method count = generation->snapshot == HEAD_OF_IMAGE ? FEATURES : METHOD_COUNT;
    char *buffers[METHOD_COUNT] = {0};
    size_t lengths[METHOD_COUNT] = {0};
    struct reader answers[METHOD_COUNT];
    rados_read_op_t op = rados_create_read_op();

    for (enum method method = 0; method < count; method++) {
        add_call(op, generation, method, &buffers[method], &lengths[method]);
        if (method >= STRIPING)
            rados_read_op_set_flags(op, LIBRADOS_OP_FLAG_FAILOK);
    }
    int rc = ask_header(rados, generation, op);

    for (enum method method = 0; method < METHOD_COUNT; method++)
        answers[method] = (struct reader){(const uint8_t *)buffers[method], lengths[method]};
    *facts = (struct generation_facts){.data_pool = generation->pool};
    decode_parentage(answers, facts);
    decode_snapshot(answers, facts);
    for (enum method method = 0; method < count; method++)
        rados_buffer_free(buffers[method]);
    return rc < 0 ? rc : 0;
}
