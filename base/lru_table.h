/* An intrusive hash table that keeps its items in order of use. It never allocates, locks or
 * evicts: the owner embeds a `struct lru_item` in each object, and removes the oldest at its own
 * limit. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

/* The top bits of a hash pick the bucket, so they must be well mixed. */
#define LRU_TABLE_BUCKET_BITS 12

struct lru_item {
    LIST_ENTRY(lru_item) bucket_link;
    TAILQ_ENTRY(lru_item) age_link;
    uint64_t hash;
    unsigned pins;
};

struct lru_table {
    LIST_HEAD(, lru_item) buckets[1 << LRU_TABLE_BUCKET_BITS];
    TAILQ_HEAD(lru_order, lru_item) by_age; /* the unpinned items, most recently used first */
    size_t count;                           /* of the unpinned items */
};

/* The table must be zeroed already, and must not move afterwards. */
void lru_table_init(struct lru_table *table);

/* Each adds an item, unpinned. Neither checks whether its key is there already. */
void lru_table_add_newest(struct lru_table *table, struct lru_item *item, uint64_t hash);
void lru_table_add_oldest(struct lru_table *table, struct lru_item *item, uint64_t hash);

/* The item must be unpinned. */
void lru_table_remove(struct lru_table *table, struct lru_item *item);

/* A pinned item can be found, but is left out of the order of use, so it is never the oldest. Pins
 * nest, and the last unpin makes the item the newest. */
void lru_table_pin(struct lru_table *table, struct lru_item *item);
void lru_table_unpin(struct lru_table *table, struct lru_item *item);

/* These walk the unpinned items. Each gives NULL if there is no such item. */
struct lru_item *lru_table_newest(const struct lru_table *table);
struct lru_item *lru_table_older(const struct lru_item *item);
struct lru_item *lru_table_oldest(const struct lru_table *table);
struct lru_item *lru_table_newer(const struct lru_item *item);

/* The rest are inline, because libovd runs them on every leased call. */

static inline size_t lru_table_bucket(uint64_t hash)
{
    return hash >> (64 - LRU_TABLE_BUCKET_BITS);
}

/* The item of this hash that `matches` the key, or NULL. The order of use does not change. */
static inline struct lru_item *
lru_table_find(const struct lru_table *table, uint64_t hash,
               bool (*matches)(const struct lru_item *item, const void *key), const void *key)
{
    struct lru_item *item;

    LIST_FOREACH (item, &table->buckets[lru_table_bucket(hash)], bucket_link) {
        if (item->hash == hash && matches(item, key))
            break;
    }
    return item;
}

/* Makes an unpinned item the newest. */
static inline void lru_table_touch(struct lru_table *table, struct lru_item *item)
{
    TAILQ_REMOVE(&table->by_age, item, age_link);
    TAILQ_INSERT_HEAD(&table->by_age, item, age_link);
}
