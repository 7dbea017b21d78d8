#include "nic/link.h"

#include "spdk/env.h"

#include <stdatomic.h>

/* One for each reactor. */
struct sender {
    struct spdk_thread *thread;
    _Atomic(struct mailbox *) mailbox; /* NULL until the thread has run */
    uint32_t links;
};

struct link {
    LIST_ENTRY(link) entry;
    struct sender *sender;
    atomic_uint references;
    char name[];
};

static struct sender *g_senders;
static uint32_t g_sender_count;
static LIST_HEAD(, link) g_links;

static void open_mailbox(void *arg)
{
    struct sender *sender = arg;

    if (!(sender->mailbox = mailbox_open()))
        _exit(EXIT_FAILURE);
}

int link_start_threads(void)
{
    uint32_t core;

    if (!(g_senders = calloc(spdk_env_get_core_count(), sizeof(*g_senders))))
        return -ENOMEM;
    SPDK_ENV_FOREACH_CORE(core)
    {
        struct sender *sender = &g_senders[g_sender_count++];
        struct spdk_cpuset only = {0};

        spdk_cpuset_set_cpu(&only, core, true);
        if (!(sender->thread = spdk_thread_create("links", &only)))
            return -ENOMEM;
        spdk_thread_send_msg(sender->thread, open_mailbox, sender);
    }
    return 0;
}

static struct sender *least_used_sender(void)
{
    struct sender *best = g_senders;

    for (uint32_t i = 1; i < g_sender_count; i++) {
        if (g_senders[i].links < best->links)
            best = &g_senders[i];
    }
    return best;
}

static struct link *find_or_add(const char *name, size_t length)
{
    struct link *link;

    for (link = LIST_FIRST(&g_links); link; link = LIST_NEXT(link, entry)) {
        if (strlen(link->name) == length && memcmp(link->name, name, length) == 0)
            return link;
    }
    if (!(link = calloc(1, sizeof(*link) + length + 1)))
        return NULL;
    memcpy(link->name, name, length);
    link->sender = least_used_sender();
    link->sender->links++;
    LIST_INSERT_HEAD(&g_links, link, entry);
    return link;
}

int link_get(const struct spdk_bdev *bdev, struct link **link)
{
    const char *name = spdk_bdev_get_name(bdev);

    *link = NULL;
    if (strcmp(spdk_bdev_get_module_name(bdev), "nvme") != 0)
        return 0;
    for (uint32_t i = 0; i < g_sender_count; i++) {
        if (!g_senders[i].mailbox)
            return -EAGAIN;
    }
    /* The initiator names a namespace after its link, with "n" and the NSID. */
    if (!(*link = find_or_add(name, strrchr(name, 'n') - name)))
        return -ENOMEM;
    (*link)->references++;
    return 0;
}

void link_put(struct link *link)
{
    if (!link || --link->references)
        return;
    link->sender->links--;
    LIST_REMOVE(link, entry);
    free(link);
}

bool link_is_shared(const struct link *link)
{
    return link->references > 1;
}

struct spdk_thread *link_thread(const struct link *link)
{
    return link->sender->thread;
}

void link_post(const struct link *link, struct letter *letter)
{
    mailbox_post(link->sender->mailbox, letter);
}
