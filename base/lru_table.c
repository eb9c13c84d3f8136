#include "base/lru_table.h"

void lru_table_init(struct lru_table *table)
{
    TAILQ_INIT(&table->by_age);
}

void lru_table_add_oldest(struct lru_table *table, struct lru_item *item, uint64_t hash)
{
    item->hash = hash;
    item->pins = 0;
    LIST_INSERT_HEAD(&table->buckets[lru_table_bucket(hash)], item, bucket_link);
    TAILQ_INSERT_TAIL(&table->by_age, item, age_link);
    table->count++;
}

void lru_table_add_newest(struct lru_table *table, struct lru_item *item, uint64_t hash)
{
    lru_table_add_oldest(table, item, hash);
    lru_table_touch(table, item);
}

void lru_table_remove(struct lru_table *table, struct lru_item *item)
{
    LIST_REMOVE(item, bucket_link);
    TAILQ_REMOVE(&table->by_age, item, age_link);
    table->count--;
}

void lru_table_pin(struct lru_table *table, struct lru_item *item)
{
    if (item->pins++)
        return;
    TAILQ_REMOVE(&table->by_age, item, age_link);
    table->count--;
}

void lru_table_unpin(struct lru_table *table, struct lru_item *item)
{
    if (--item->pins)
        return;
    TAILQ_INSERT_HEAD(&table->by_age, item, age_link);
    table->count++;
}

struct lru_item *lru_table_newest(const struct lru_table *table)
{
    return TAILQ_FIRST(&table->by_age);
}

struct lru_item *lru_table_older(const struct lru_item *item)
{
    return TAILQ_NEXT(item, age_link);
}

struct lru_item *lru_table_newer(const struct lru_item *item)
{
    return TAILQ_PREV(item, lru_order, age_link);
}

struct lru_item *lru_table_oldest(const struct lru_table *table)
{
    return TAILQ_LAST(&table->by_age, lru_order);
}
