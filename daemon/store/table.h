/* A table of records in memory, sorted by id. A record is a packed protobuf message. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define STORE_ID_BYTES 17
#define STORE_ID_DIGITS (STORE_ID_BYTES - 1)

/* A record never changes once it is filled, so another thread may read it. */
struct record {
    uint32_t size;
    char id[STORE_ID_BYTES];
    uint8_t is_removal; /* in a list of changes: remove the record with this id */
    uint8_t packed[];
};

/* The size of a record, with the padding that keeps the next one in a block aligned. */
size_t record_bytes(size_t packed_size);

/* Allocates a record. If `packed` is NULL, the caller fills in the bytes. The caller frees it. */
struct record *record_new(const char *id, const uint8_t *packed, size_t size);

/* A sorted array of records, which it does not own. */
struct record_list {
    struct record **records;
    size_t count;
};

/*
 * A zeroed table is empty. It owns its records. Those that were loaded are contiguous in `block`,
 * and later ones are allocated one by one.
 */
struct table {
    struct record_list list;
    size_t capacity;
    uint8_t *block;
    size_t block_bytes, mapped_bytes;
};

void table_clear(struct table *table);

/* The position of the first record whose id is not before `id`. */
size_t table_seek(struct record_list list, const char *id);

/* Returns NULL if no record has this id. */
struct record *table_find(struct record_list list, const char *id);

/*
 * These two return the record that was replaced or removed, or NULL. The caller frees it with
 * table_free, which leaves alone a record that is in the block.
 */
struct record *table_put(struct table *table, struct record *record);
struct record *table_take(struct table *table, const char *id);
void table_free(const struct table *table, struct record *record);

/*
 * To load an empty table, call table_extend_block and fill the space that it returns, as often as
 * needed. It returns NULL if memory runs out. Then call table_index_block, which returns false
 * unless the block holds whole records in order of id.
 */
uint8_t *table_extend_block(struct table *table, size_t bytes);
bool table_index_block(struct table *table);
