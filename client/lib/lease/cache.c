#include "client/lib/lease/cache.h"

#include "client/lib/lease/holdings.h"
#include "client/lib/lease/step_history.h"

static size_t bucket_of(const struct form *form)
{
    return form->hash >> (64 - CACHE_BUCKET_BITS);
}

void cache_init(struct cache *cache)
{
    TAILQ_INIT(&cache->by_age);
}

struct lease *cache_find(struct cache *cache, const struct form *form)
{
    struct lease *lease;

    LIST_FOREACH (lease, &cache->buckets[bucket_of(form)], bucket_link) {
        if (form_equal(form, &lease->form)) {
            TAILQ_REMOVE(&cache->by_age, lease, age_link);
            TAILQ_INSERT_TAIL(&cache->by_age, lease, age_link);
            return lease;
        }
    }
    return NULL;
}

void cache_remove(struct cache *cache, struct lease *lease)
{
    LIST_REMOVE(lease, bucket_link);
    TAILQ_REMOVE(&cache->by_age, lease, age_link);
    cache->count--;
    holdings_count(lease, -1);
    pins_destroy(lease->pins);
    lease->pins = NULL;
    lease_drop(lease);
}

void cache_insert(struct cache *cache, struct lease *lease)
{
    struct lease *old = cache_find(cache, &lease->form);

    if (old) {
        lease->pins = old->pins;
        old->pins = NULL;
    }
    if (!old && cache->count == CACHE_LIMIT_LEASES)
        old = TAILQ_FIRST(&cache->by_age);
    holdings_count(lease_hold(lease), 1);
    if (old)
        cache_remove(cache, old);
    LIST_INSERT_HEAD(&cache->buckets[bucket_of(&lease->form)], lease, bucket_link);
    TAILQ_INSERT_TAIL(&cache->by_age, lease, age_link);
    cache->count++;
}
