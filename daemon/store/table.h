/* Packed messages in memory, in order of id. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define DENIAL_ID_BYTES 17
#define STORE_ID_DIGITS (DENIAL_ID_BYTES - 1)

/* Never changed once it is made, so that another thread may read it. */
struct record {
    uint32_t size;
    char id[DENIAL_ID_BYTES];
    uint8_t is_removal; /* in a list of changes */
    uint8_t packed[];
};

/* With the padding that keeps the next record of a block aligned. */
size_t record_bytes(size_t packed_size);

/* The caller fills `packed`, unless it is given, and frees the record. */
struct record *record_new(const char *id, const uint8_t *packed, size_t size);

/* Records that someone else owns. */
struct record_list {
    struct record **records;
    size_t count;
};

/* Zeroed, it is empty. It owns its records: those that were loaded lie end to end in `block`. */
struct table {
    struct record_list list;
    size_t capacity;
    uint8_t *block;
    size_t block_bytes, mapped_bytes;
};

void table_clear(struct table *table);

/* The position of the first record whose id is not before `id`. */
size_t table_seek(struct record_list list, const char *id);

/* NULL if there is none. */
struct record *table_find(struct record_list list, const char *id);

/* Each gives the record that has left the table, if any, which the caller passes to table_free. */
struct record *table_put(struct table *table, struct record *record);
struct record *table_take(struct table *table, const char *id);
void table_free(const struct table *table, struct record *record);

/*
 * To load an empty table, fill one extension of its block after another, then index it.
 * They give NULL if memory has run out, and false if the block is not whole records in order.
 */
uint8_t *table_extend_block(struct table *table, size_t bytes);
bool table_index_block(struct table *table);
