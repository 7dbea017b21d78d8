/* A target that has been fenced ends at once, and the control plane starts another, with new Ceph clients. */
#pragma once

#include <errno.h>

#define EBLOCKLISTED ESHUTDOWN

/* Any thread. */
void exit_fenced(const char *evidence);

/* Any thread. Ends the process if rc says that Ceph has blocklisted us, and otherwise returns rc. */
int exit_if_fenced(int rc);
