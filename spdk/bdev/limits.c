#include "bdev/limits.h"

#include "spdk/util.h"

#include "util/clock.h"

void limits_set(struct limits *limits, const uint64_t per_second[LIMIT_COUNT], uint64_t burst_ns)
{
    for (int i = 0; i < LIMIT_COUNT; i++)
        limits->per_second[i] = per_second[i];
    limits->burst_ns = burst_ns;
    limits_refresh(limits);
}

void limits_refresh(struct limits *limits)
{
    bool any = limits->shared && limits->shared->any;

    for (int i = 0; i < LIMIT_COUNT; i++)
        any |= limits->per_second[i] > 0;
    limits->any = any;
}

static enum limit limit_of(enum direction direction)
{
    return direction == DIRECTION_READ ? LIMIT_READ_BYTES : LIMIT_WRITTEN_BYTES;
}

static uint64_t book(struct limits *limits, enum limit limit, uint64_t amount, uint64_t earliest_ns)
{
    uint64_t per_second = limits->per_second[limit], booked_until_ns = limits->booked_until_ns[limit], start_ns;

    if (per_second == 0)
        return 0;
    uint64_t slice_ns = (unsigned __int128)amount * NS_PER_SEC / per_second;
    do {
        start_ns = spdk_max(booked_until_ns, earliest_ns);
    } while (!atomic_compare_exchange_weak(&limits->booked_until_ns[limit], &booked_until_ns, start_ns + slice_ns));
    return start_ns;
}

uint64_t limits_book(struct limits *limits, enum direction direction, uint64_t bytes, uint64_t now)
{
    uint64_t burst_ns = limits->burst_ns, earliest_ns = now - spdk_min(burst_ns, now);
    uint64_t by_commands = book(limits, LIMIT_COMMANDS, 1, earliest_ns);
    uint64_t by_bytes = book(limits, LIMIT_BYTES, bytes, earliest_ns);
    uint64_t by_direction = book(limits, limit_of(direction), bytes, earliest_ns);
    uint64_t by_shared = limits->shared ? limits_book(limits->shared, direction, bytes, now) : 0;

    return spdk_max(spdk_max(by_commands, by_shared), spdk_max(by_bytes, by_direction));
}

static uint64_t times_within(uint64_t per_second, uint64_t amount, uint64_t span_ns)
{
    return per_second && amount ? (unsigned __int128)per_second * span_ns / NS_PER_SEC / amount : UINT64_MAX;
}

uint64_t limits_commands_within(const struct limits *limits, enum direction direction, uint64_t bytes, uint64_t span_ns)
{
    uint64_t by_commands = times_within(limits->per_second[LIMIT_COMMANDS], 1, span_ns);
    uint64_t by_bytes = times_within(limits->per_second[LIMIT_BYTES], bytes, span_ns);
    uint64_t by_direction = times_within(limits->per_second[limit_of(direction)], bytes, span_ns);
    uint64_t by_shared =
        limits->shared ? limits_commands_within(limits->shared, direction, bytes, span_ns) : UINT64_MAX;

    return spdk_min(spdk_min(by_commands, by_shared), spdk_min(by_bytes, by_direction));
}

bool limits_are_reached(const struct limits *limits, enum direction direction, uint64_t now)
{
    return limits->any &&
           (limits->booked_until_ns[LIMIT_COMMANDS] > now || limits->booked_until_ns[LIMIT_BYTES] > now ||
            limits->booked_until_ns[limit_of(direction)] > now);
}

void limits_cancel_bookings(struct limits *limits, uint64_t now)
{
    for (int i = 0; i < LIMIT_COUNT; i++)
        limits->booked_until_ns[i] = now;
    if (limits->shared)
        limits_cancel_bookings(limits->shared, now);
}
