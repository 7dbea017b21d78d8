#include "rbd/lineage.h"

#include "spdk/stdinc.h"

#include "msgr/wire.h"
#include "rbd/fenced.h"

#define HEAD_OF_IMAGE ((uint64_t)-2)
#define MAX_ANCESTORS 1024
#define NAME_BYTES 1024

/* An image at a snapshot. */
struct generation {
    int64_t pool;
    char namespace[NAME_BYTES], id[NAME_BYTES];
    uint64_t snapshot;
};

/* One method of Ceph's RBD class (src/cls/rbd/cls_rbd.cc), and its answer. */
struct method {
    const char *name;
    char *answer;
    size_t length;
    int result;
};

static int add_pool(struct lineage *lineage, rados_t rados, int64_t id)
{
    for (unsigned i = 0; i < lineage->count; i++) {
        if (rados_ioctx_get_id(lineage->pools[i]) == id)
            return 0;
    }
    if (lineage->count == MAX_LINEAGE_POOLS)
        return -E2BIG;
    int rc = rados_ioctx_create2(rados, id, &lineage->pools[lineage->count]);
    if (rc == 0)
        lineage->count++;
    return rc;
}

static struct reader answer_of(const struct method *method)
{
    return (struct reader){(const uint8_t *)method->answer, method->length};
}

static void get_name(struct reader *reader, char name[NAME_BYTES])
{
    uint32_t length;
    const uint8_t *bytes = get_blob(reader, &length);

    snprintf(name, NAME_BYTES, "%.*s", bytes ? (int)length : 0, bytes ? (const char *)bytes : "");
}

static int ask_header(rados_t rados, const struct generation *image, struct method *methods, int count)
{
    char header[sizeof("rbd_header.") + NAME_BYTES];
    rados_ioctx_t pool;
    int rc = rados_ioctx_create2(rados, image->pool, &pool);

    if (rc < 0)
        return rc;
    rados_ioctx_set_namespace(pool, image->namespace);
    snprintf(header, sizeof(header), "rbd_header.%s", image->id);
    rados_read_op_t op = rados_create_read_op();
    /* Those that take no snapshot ignore it. */
    for (struct method *method = methods; method < methods + count; method++)
        rados_read_op_exec(op, "rbd", method->name, (const char *)&image->snapshot, sizeof(image->snapshot),
                           &method->answer, &method->length, &method->result);
    rc = exit_if_fenced(rados_read_op_operate(op, pool, header, 0));
    rados_release_read_op(op);
    rados_ioctx_destroy(pool);
    return rc;
}

/* Adds the image's pools and turns it into its parent. Returns 1 if there is one, and 0 if not. */
static int step_to_parent(struct lineage *lineage, rados_t rados, struct generation *image)
{
    struct method methods[] = {{"get_data_pool"}, {"parent_overlap_get"}, {"parent_get"}};
    int rc = add_pool(lineage, rados, image->pool) ?: ask_header(rados, image, methods, 3);
    struct reader data_pool = answer_of(&methods[0]), overlap = answer_of(&methods[1]), parent = answer_of(&methods[2]);
    int64_t data_pool_id = get_u64(&data_pool);
    bool has_parent = get_u8(&overlap) && get_u64(&overlap) > 0;

    get_bytes(&parent, 1 + 1 + 4); /* version and length */
    image->pool = get_u64(&parent);
    get_name(&parent, image->namespace);
    get_name(&parent, image->id);
    image->snapshot = get_u64(&parent);
    for (int i = 0; i < 3; i++)
        rados_buffer_free(methods[i].answer);
    if (rc >= 0 && !data_pool.failed && data_pool_id >= 0)
        rc = add_pool(lineage, rados, data_pool_id);
    return rc < 0 ? rc : has_parent && !parent.failed;
}

static int read_once(struct lineage *lineage, rados_t rados, rados_ioctx_t pool, const char *image_id)
{
    struct generation image = {rados_ioctx_get_id(pool), .snapshot = HEAD_OF_IMAGE};
    int rc = 1;

    lineage->count = 0;
    /* The old format has neither data pools nor parents. */
    if (!image_id[0])
        return add_pool(lineage, rados, image.pool);
    rados_ioctx_get_namespace(pool, image.namespace, sizeof(image.namespace));
    snprintf(image.id, sizeof(image.id), "%s", image_id);
    for (int depth = 0; rc > 0 && depth < MAX_ANCESTORS; depth++)
        rc = step_to_parent(lineage, rados, &image);
    return rc < 0 ? rc : 0;
}

int lineage_read(struct lineage *lineage, rados_t rados, rados_ioctx_t pool, const char *image_id)
{
    int rc = read_once(lineage, rados, pool, image_id);

    /* A clone may have been flattened, and its parent removed, between two reads. */
    if (rc == -ENOENT) {
        lineage_free(lineage);
        rc = read_once(lineage, rados, pool, image_id);
    }
    return lineage_exists(lineage) ? rc : -ENOENT;
}

void lineage_free(struct lineage *lineage)
{
    for (unsigned i = 0; i < lineage->count; i++)
        rados_ioctx_destroy(lineage->pools[i]);
    lineage->count = 0;
}

bool lineage_exists(const struct lineage *lineage)
{
    char name[1];

    /* Of a pool that is there, this says ERANGE. */
    for (unsigned i = 0; i < lineage->count; i++) {
        if (rados_ioctx_get_pool_name(lineage->pools[i], name, sizeof(name)) == -ENOENT)
            return false;
    }
    return true;
}
