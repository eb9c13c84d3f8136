#include "daemon/denials/guard_index.h"

#include <stdlib.h>
#include <string.h>

void guard_index_put(struct guard_index *index, const char *id, const struct guard_entry *entry)
{
    free(table_put(&index->entries, record_new(id, (const uint8_t *)entry, sizeof *entry)));
}

void guard_index_remove(struct guard_index *index, const char *id)
{
    free(table_take(&index->entries, id));
}

const char *guard_index_at(const struct guard_index *index, size_t position,
                           struct guard_entry *entry)
{
    if (position >= index->entries.list.count)
        return NULL;

    const struct record *record = index->entries.list.records[position];
    memcpy(entry, record->packed, sizeof *entry);
    return record->id;
}

static bool goes_before(const struct guard_entry *a, const struct guard_entry *b)
{
    return a->is_minor != b->is_minor ? a->is_minor : a->created < b->created;
}

struct guard_usage guard_index_usage(const struct guard_index *index, uid_t user)
{
    struct guard_entry entry, oldest = {0}, oldest_with_bytes = {0};
    struct guard_usage usage = {0};
    const char *id;

    for (size_t i = 0; (id = guard_index_at(index, i, &entry)); i++) {
        if (entry.user != user)
            continue;
        if (!usage.count++ || goes_before(&entry, &oldest)) {
            oldest = entry;
            memcpy(usage.oldest, id, sizeof usage.oldest);
        }
        if (entry.bytes && (!usage.bytes || goes_before(&entry, &oldest_with_bytes))) {
            oldest_with_bytes = entry;
            memcpy(usage.oldest_with_bytes, id, sizeof usage.oldest_with_bytes);
        }
        usage.bytes += entry.bytes;
    }
    return usage;
}
