/*
 * Sixteen reactors' queues under a limit of 10240 descriptors send to each of 1,000 OSDs, which are one silent socket.
 * Prints the number of descriptors that the queues hold then, and after their end.
 */
#include "direct/osd_queue.h"

#include "spdk/stdinc.h"

#define REACTORS 16
#define OSDS 1000
#define DESCRIPTORS 10240

static struct ceph_pg_route g_pgs[OSDS];
static struct ceph_address g_osds[OSDS];
static const struct ceph_pool POOL = {.id = 1, .pg_count = OSDS, .pgs = g_pgs};
static const struct ceph_map MAP = {1, 1, OSDS, &POOL, g_osds};

bool ceph_map_refresh(struct ceph_session *session, const struct ceph_map **map)
{
    bool changed = *map != &MAP;

    *map = &MAP;
    return changed;
}

void ceph_map_release(const struct ceph_map *map)
{
}

/* Object N is in PG N, on OSD N. */
uint32_t ceph_locate(const struct ceph_pool *pool, const char *key, size_t length, uint32_t *hash)
{
    char digits[5] = "";

    return *hash = strtoul(memcpy(digits, key + length - 4, 4), NULL, 16);
}

uint64_t ceph_session_global_id(const struct ceph_session *session)
{
    return 1;
}

uint64_t ceph_supported_features(void)
{
    return 0;
}

static void ignore_wake(struct osd_queue *queue)
{
}

static int count_descriptors(void)
{
    int count = 0;

    for (int fd = 0; fd < DESCRIPTORS; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

int main(void)
{
    static const struct object_set OBJECTS = {.pool = 1};
    struct ceph_address address = {.type = 2, .socket.v4 = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}};
    struct osd_queue *queues[REACTORS];
    struct osd_sender *senders[REACTORS];
    int listener = socket(AF_INET, SOCK_STREAM, 0), taken = 0;

    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTORS, DESCRIPTORS}) != 0 ||
        bind(listener, &address.socket.any, sizeof(address.socket.v4)) != 0 || listen(listener, 1) != 0 ||
        getsockname(listener, &address.socket.any, &(socklen_t){sizeof(address.socket)}) != 0) {
        perror("osd_queue_test");
        return 1;
    }
    for (int osd = 0; osd < OSDS; osd++) {
        g_pgs[osd].primary = osd;
        g_osds[osd] = address;
    }
    int before = count_descriptors();
    for (int reactor = 0; reactor < REACTORS; reactor++) {
        queues[reactor] = osd_queue_create(ignore_wake);
        senders[reactor] = osd_sender_get(queues[reactor], NULL, &address);
    }
    for (int i = 0; i < REACTORS * OSDS; i++)
        taken += osd_submit(senders[i % REACTORS], &(struct osd_request){.op = {&OBJECTS, i / REACTORS}});
    int most = count_descriptors() - before;
    for (int reactor = 0; reactor < REACTORS; reactor++) {
        osd_sender_put(senders[reactor]);
        osd_queue_destroy(queues[reactor]);
    }
    printf("{\"taken\": %d, \"most\": %d, \"left\": %d}\n", taken, most, count_descriptors() - before);
    return 0;
}
