/*
 * An image's QoS limits. Each command books the next free slice of time under every limit that applies to it, so the
 * reactors share a limit first come, first served, with no timer between them. Any thread may call.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum limit {
    LIMIT_COMMANDS,
    LIMIT_BYTES,
    LIMIT_READ_BYTES,
    LIMIT_WRITTEN_BYTES,
    LIMIT_COUNT
};

enum direction {
    DIRECTION_READ,
    DIRECTION_WRITE,
    DIRECTION_COUNT
};

/* Starts zeroed, which is no limit. */
struct limits {
    atomic_bool any;                          /* of these or the shared ones */
    _Atomic(struct limits *) shared;          /* with other images; they apply as well. Never changes once it is set */
    _Atomic uint64_t per_second[LIMIT_COUNT]; /* 0 for none */
    _Atomic uint64_t burst_ns;                /* how much unused time may be made up for */
    _Atomic uint64_t booked_until_ns[LIMIT_COUNT];
};

void limits_set(struct limits *limits, const uint64_t per_second[LIMIT_COUNT], uint64_t burst_ns);

/* After the shared limits have been set. */
void limits_refresh(struct limits *limits);

/* Returns when the command may start, which may be in the past. */
uint64_t limits_book(struct limits *limits, enum direction direction, uint64_t bytes, uint64_t now);

/* How many commands of this size the limits let start in that time; UINT64_MAX if they do not apply. */
uint64_t limits_commands_within(const struct limits *limits, enum direction direction, uint64_t bytes,
                                uint64_t span_ns);

/* Whether a command that came now would have to wait. */
bool limits_are_reached(const struct limits *limits, enum direction direction, uint64_t now);

/* For when the waiting commands have failed, or are about to book again. */
void limits_cancel_bookings(struct limits *limits, uint64_t now);
