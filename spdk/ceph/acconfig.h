/* Stands in for the header that Ceph's build generates: the settings of Debian's build that its headers depend on. */
#pragma once

#define CEPH_HEADERS_VERSION "20.2.4"

#define CEPH_LITTLE_ENDIAN
#define HAVE_LINUX_TYPES_H 1
#define HAVE_SYS_TYPES_H 1
#define HAVE_FUNC
#define HAVE_PRETTY_FUNC
#define HAVE_STATIC_CAST
#define HAVE_PTHREAD_SPINLOCK
#define HAVE_REENTRANT_STRSIGNAL
#define HAVE_STDLIB_MAP_SPLICING
#define HAVE_THREAD_SAFE_RES_QUERY
#define STRERROR_R_CHAR_P 1
