#include "nvmf/descriptors.h"

#include "spdk/stdinc.h"
#include "spdk/env.h"
#include "spdk/log.h"

#define RESERVE_SHARE 8
#define SHORTAGE_SHARE 4

/* Given up for a moment when there is no other. SPDK accepts on the app thread only. */
static int g_spare_fd = -1;

/* The linker sends SPDK's calls here. */
int __wrap_accept(int listener, struct sockaddr *address, socklen_t *length);
int __real_accept(int listener, struct sockaddr *address, socklen_t *length);

static int open_spare(void)
{
    return open("/dev/null", O_RDONLY | O_CLOEXEC);
}

static bool is_in_last_share(int fd, unsigned share)
{
    struct rlimit limit;

    getrlimit(RLIMIT_NOFILE, &limit);
    return (rlim_t)fd >= limit.rlim_cur - limit.rlim_cur / share;
}

static bool is_next_in_last_share(unsigned share)
{
    int lowest_free = open_spare();

    if (lowest_free < 0)
        return true;
    close(lowest_free);
    return is_in_last_share(lowest_free, share);
}

bool descriptors_are_short(void)
{
    return is_next_in_last_share(SHORTAGE_SHARE);
}

bool descriptors_are_spent(void)
{
    return is_next_in_last_share(RESERVE_SHARE);
}

static bool is_for_management(int fd)
{
    int family = AF_UNSPEC;

    getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof(family)});
    return family == AF_UNIX;
}

/* A connection that stayed in the listener's queue would wake the reactor again and again. */
int __wrap_accept(int listener, struct sockaddr *address, socklen_t *length)
{
    if (g_spare_fd < 0)
        g_spare_fd = open_spare();
    int fd = __real_accept(listener, address, length);
    bool exhausted = fd < 0 && (errno == EMFILE || errno == ENFILE);

    if (exhausted) {
        close(g_spare_fd);
        g_spare_fd = -1;
        fd = __real_accept(listener, NULL, NULL);
    }
    if (fd < 0 || (!exhausted && (!is_in_last_share(fd, RESERVE_SHARE) || is_for_management(fd))))
        return fd;
    close(fd);
    if (g_spare_fd < 0)
        g_spare_fd = open_spare();
    SPDK_ERRLOG_RATELIMIT("Refused a connection for want of descriptors: raise the nofile limit\n");
    errno = EAGAIN;
    return -1;
}
