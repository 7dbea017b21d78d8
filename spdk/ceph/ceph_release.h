/* Stands in for a header that Ceph's build generates. */
#pragma once

#define CEPH_RELEASE 20
#define CEPH_RELEASE_NAME "tentacle"
#define CEPH_RELEASE_TYPE "stable"
