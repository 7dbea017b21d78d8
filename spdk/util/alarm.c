#include "util/alarm.h"

#include "spdk/stdinc.h"
#include "spdk/thread.h"

#include <sys/timerfd.h>

#include "util/clock.h"

#define UNSET UINT64_MAX
#define POLL_PERIOD_US 100

struct alarm {
    void (*ring)(void *arg);
    void *arg;
    uint64_t when_ns;
    int timer_fd; /* -1 when the thread polls */
    struct spdk_interrupt *interrupt;
    struct spdk_poller *poller;
};

static int ring_if_due(void *arg)
{
    struct alarm *alarm = arg;
    uint64_t expirations;

    if (alarm->timer_fd >= 0 ? read(alarm->timer_fd, &expirations, sizeof(expirations)) < 0 : now_ns() < alarm->when_ns)
        return SPDK_POLLER_IDLE;
    alarm->when_ns = UNSET;
    alarm->ring(alarm->arg);
    return SPDK_POLLER_BUSY;
}

struct alarm *alarm_open(void (*ring)(void *arg), void *arg)
{
    struct alarm *alarm = malloc(sizeof(*alarm));

    if (!alarm)
        return NULL;
    *alarm = (struct alarm){ring, arg, UNSET, -1};
    if (!spdk_interrupt_mode_is_enabled())
        alarm->poller = SPDK_POLLER_REGISTER(ring_if_due, alarm, POLL_PERIOD_US);
    else if ((alarm->timer_fd = timerfd_create(CLOCK_BOOTTIME, TFD_NONBLOCK | TFD_CLOEXEC)) >= 0)
        alarm->interrupt = SPDK_INTERRUPT_REGISTER(alarm->timer_fd, ring_if_due, alarm);
    if (!alarm->poller && !alarm->interrupt) {
        alarm_close(alarm);
        return NULL;
    }
    return alarm;
}

void alarm_close(struct alarm *alarm)
{
    spdk_poller_unregister(&alarm->poller);
    spdk_interrupt_unregister(&alarm->interrupt);
    if (alarm->timer_fd >= 0)
        close(alarm->timer_fd);
    free(alarm);
}

void alarm_set(struct alarm *alarm, uint64_t when_ns)
{
    struct itimerspec setting = {.it_value = {when_ns / NS_PER_SEC, when_ns % NS_PER_SEC}};

    if (when_ns >= alarm->when_ns)
        return;
    alarm->when_ns = when_ns;
    if (alarm->timer_fd >= 0)
        timerfd_settime(alarm->timer_fd, TFD_TIMER_ABSTIME, &setting, NULL);
}
