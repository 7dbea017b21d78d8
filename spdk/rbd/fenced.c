#include "rbd/fenced.h"

#include "spdk/log.h"

#define EXIT_FENCED 75

void exit_fenced(const char *evidence)
{
    SPDK_ERRLOG("This gateway was fenced: %s\n", evidence);
    _exit(EXIT_FENCED);
}

int exit_if_fenced(int rc)
{
    if (rc == -EBLOCKLISTED)
        exit_fenced("Ceph has blocklisted one of its clients");
    return rc;
}
