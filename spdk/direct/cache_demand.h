/* Gives the cache of parents memory for the most data that open clones' ancestors have ever held together. */
#pragma once

#include <stdint.h>

/* Any thread. A job takes the memory. */
void cache_demand_change(int64_t bytes);
