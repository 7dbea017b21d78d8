#include "bdev/shared_limits.h"

#include "bdev/admission.h"

struct group {
    struct limits limits;
    uint32_t members;
    LIST_ENTRY(group) entry;
    char name[];
};

static LIST_HEAD(, group) g_groups;

static struct group *find_group(const char *name)
{
    struct group *group;

    LIST_FOREACH (group, &g_groups, entry) {
        if (strcmp(group->name, name) == 0)
            return group;
    }
    return NULL;
}

void shared_limits_leave(struct rbd_bdev *rbd)
{
    struct limits *shared = rbd->admission.limits.shared;
    struct group *group = shared ? SPDK_CONTAINEROF(shared, struct group, limits) : NULL;

    if (group && --group->members == 0) {
        LIST_REMOVE(group, entry);
        free(group);
    }
}

int shared_limits_join(struct rbd_bdev *rbd, const char *name)
{
    struct group *group = find_group(name);

    if (rbd->admission.limits.shared)
        return group && rbd->admission.limits.shared == &group->limits ? 0 : -EEXIST;
    if (!group) {
        if (!(group = calloc(1, sizeof(*group) + strlen(name) + 1)))
            return -ENOMEM;
        strcpy(group->name, name);
        LIST_INSERT_HEAD(&g_groups, group, entry);
    }
    group->members++;
    rbd->admission.limits.shared = &group->limits;
    return 0;
}

void shared_limits_set(const char *name, const uint64_t per_second[LIMIT_COUNT], uint64_t burst_ns)
{
    struct group *group = find_group(name);

    if (!group)
        return;
    limits_set(&group->limits, per_second, burst_ns);
    for (struct spdk_bdev *bdev = spdk_bdev_first(); bdev; bdev = spdk_bdev_next(bdev)) {
        struct rbd_bdev *rbd = rbd_bdev_of(bdev);

        if (rbd && !rbd->closing && rbd->admission.limits.shared == &group->limits)
            admission_note_limits(rbd);
    }
}
