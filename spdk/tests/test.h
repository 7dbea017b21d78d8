/* cmocka, and the seeded randomness that the tests share. */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/util.h"

#include <setjmp.h>

#include <cmocka.h>

#define TEST(name) static void name(void **state)

static inline uint32_t below(uint32_t limit)
{
    return random() % limit;
}
