/* Keeping the cache of compiled code within its limit, from another thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct dispatcher;

struct eviction {
    uint64_t limit_bytes;
    uint64_t cache_bytes; /* as the last trim left it */
    bool running, due;
};

/* For when the cache may have grown. */
void eviction_start(struct dispatcher *dispatcher);
