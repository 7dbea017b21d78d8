/* Calls back on the SPDK thread that opened it, at a chosen time. It costs nothing while it is not set. */
#pragma once

#include <stdint.h>

struct alarm;

struct alarm *alarm_open(void (*ring)(void *arg), void *arg);
void alarm_close(struct alarm *alarm);

/* By now_ns(). Of several times, only the earliest counts. */
void alarm_set(struct alarm *alarm, uint64_t when_ns);
