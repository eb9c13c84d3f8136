#include "daemon/store/table.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/alloc.h"

#define MIN_BLOCK_BYTES ((size_t)64 << 10)

size_t record_bytes(size_t packed_size)
{
    size_t alignment = _Alignof(struct record);

    return (offsetof(struct record, packed) + packed_size + alignment - 1) / alignment * alignment;
}

struct record *record_new(const char *id, const uint8_t *packed, size_t size)
{
    struct record *record = alloc_zeroed(1, record_bytes(size));

    assert(strlen(id) == STORE_ID_DIGITS && size <= UINT32_MAX);
    record->size = (uint32_t)size;
    memcpy(record->id, id, STORE_ID_BYTES);
    if (packed)
        memcpy(record->packed, packed, size);
    return record;
}

void table_free(const struct table *table, struct record *record)
{
    if ((uintptr_t)record - (uintptr_t)table->block >= table->block_bytes)
        free(record);
}

void table_clear(struct table *table)
{
    for (size_t i = 0; i < table->list.count; i++)
        table_free(table, table->list.records[i]);
    free(table->list.records);
    if (table->block)
        munmap(table->block, table->mapped_bytes);
    *table = (struct table){0};
}

size_t table_seek(struct record_list list, const char *id)
{
    size_t low = 0, high = list.count;

    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(list.records[middle]->id, id) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool is_at(struct record_list list, size_t at, const char *id)
{
    return at < list.count && strcmp(list.records[at]->id, id) == 0;
}

struct record *table_find(struct record_list list, const char *id)
{
    size_t at = table_seek(list, id);

    return is_at(list, at, id) ? list.records[at] : NULL;
}

static void insert(struct table *table, size_t at, struct record *record)
{
    struct record_list *list = &table->list;

    if (list->count == table->capacity) {
        table->capacity = 2 * table->capacity + 16;
        list->records = alloc_resize(list->records, table->capacity, sizeof(struct record *));
    }
    memmove(&list->records[at + 1], &list->records[at],
            (list->count++ - at) * sizeof(struct record *));
    list->records[at] = record;
}

struct record *table_put(struct table *table, struct record *record)
{
    size_t at = table_seek(table->list, record->id);

    if (!is_at(table->list, at, record->id)) {
        insert(table, at, record);
        return NULL;
    }

    struct record *replaced = table->list.records[at];
    table->list.records[at] = record;
    return replaced;
}

struct record *table_take(struct table *table, const char *id)
{
    struct record_list *list = &table->list;
    size_t at = table_seek(*list, id);

    if (!is_at(*list, at, id))
        return NULL;

    struct record *taken = list->records[at];
    memmove(&list->records[at], &list->records[at + 1],
            (--list->count - at) * sizeof(struct record *));
    return taken;
}

uint8_t *table_extend_block(struct table *table, size_t bytes)
{
    size_t needed = table->block_bytes + bytes;

    if (needed > table->mapped_bytes) {
        size_t size = MIN_BLOCK_BYTES;
        while (size < needed)
            size *= 2;

        void *block = table->block ? mremap(table->block, table->mapped_bytes, size, MREMAP_MAYMOVE)
                                   : mmap(NULL, size, PROT_READ | PROT_WRITE,
                                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (block == MAP_FAILED)
            return NULL;
        /* A large block would otherwise slow the fork of every child. */
        madvise(block, size, MADV_DONTFORK);
        madvise(block, size, MADV_HUGEPAGE);
        table->block = block;
        table->mapped_bytes = size;
    }
    table->block_bytes = needed;
    return table->block + needed - bytes;
}

bool table_index_block(struct table *table)
{
    const char *previous = "";

    for (size_t at = 0; at < table->block_bytes;) {
        struct record *record = (struct record *)(table->block + at);
        size_t left = table->block_bytes - at;

        if (left < record_bytes(0) || left < record_bytes(record->size) ||
            strnlen(record->id, STORE_ID_BYTES) != STORE_ID_DIGITS ||
            strcmp(previous, record->id) >= 0)
            return false;
        insert(table, table->list.count, record);
        previous = record->id;
        at += record_bytes(record->size);
    }
    return true;
}
