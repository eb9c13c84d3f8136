/* The leases of a client, by form. The least recently used make way for new ones. */
#pragma once

#include "client/lib/lease/lease.h"

#define CACHE_LIMIT_LEASES 4096
#define CACHE_BUCKET_BITS 12

struct cache {
    LIST_HEAD(, lease) buckets[1 << CACHE_BUCKET_BITS];
    TAILQ_HEAD(, lease) by_age; /* least recently used first */
    size_t count;
};

/* It must be zeroed. */
void cache_init(struct cache *cache);

/* NULL if there is none. Hold it before letting go of the lock. */
struct lease *cache_find(struct cache *cache, const struct form *form);

/* In place of any other of the same form. The cache takes a hold of its own. */
void cache_insert(struct cache *cache, struct lease *lease);
void cache_remove(struct cache *cache, struct lease *lease);
