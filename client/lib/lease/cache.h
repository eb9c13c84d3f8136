/*
 * A client's leases, found by call key. When the cache is full, the least recently used is dropped.
 * Every function needs the client's lock.
 */
#pragma once

#include "base/lru_table.h"
#include "client/lib/lease/lease.h"

#define CACHE_LIMIT_LEASES 4096

/* Counts as a use. NULL if there is none. Hold the lease before releasing the lock. */
struct lease *cache_find(struct lru_table *cache, const struct call_key *key);

/* Replaces any lease with the same key, whose step history it takes over. The cache holds it. */
void cache_insert(struct lru_table *cache, struct lease *lease);
void cache_remove(struct lru_table *cache, struct lease *lease);

/* These walk the leases from the least recently used, and give NULL at the end. */
static inline struct lease *cache_oldest(const struct lru_table *cache)
{
    return (struct lease *)lru_table_oldest(cache);
}

static inline struct lease *cache_newer(const struct lease *lease)
{
    return (struct lease *)lru_table_newer(&lease->item);
}
