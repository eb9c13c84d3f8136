#include "client/lib/lease/cache.h"

#include "client/lib/lease/holdings.h"
#include "client/lib/lease/step_history.h"

static bool has_key(const struct lru_item *item, const void *key)
{
    return call_key_equal(key, &((const struct lease *)item)->key);
}

struct lease *cache_find(struct lru_table *cache, const struct call_key *key)
{
    struct lru_item *item = lru_table_find(cache, key->hash, has_key, key);

    if (item)
        lru_table_touch(cache, item);
    return (struct lease *)item;
}

void cache_remove(struct lru_table *cache, struct lease *lease)
{
    lru_table_remove(cache, &lease->item);
    holdings_count(lease, -1);
    step_history_destroy(lease->history);
    lease->history = NULL;
    lease_drop(lease);
}

void cache_insert(struct lru_table *cache, struct lease *lease)
{
    struct lease *old = cache_find(cache, &lease->key);

    if (old) {
        lease->history = old->history;
        old->history = NULL;
    }
    if (!old && cache->count == CACHE_LIMIT_LEASES)
        old = (struct lease *)lru_table_oldest(cache);
    holdings_count(lease_hold(lease), 1);
    if (old)
        cache_remove(cache, old);
    lru_table_add_newest(cache, &lease->item, lease->key.hash);
}
