/*
 * Reading and writing a store's database with LMDB. A damaged file can crash or hang LMDB, so only
 * the store's child calls these. `folder` is a descriptor of the database's folder.
 *
 * In data.mdb, the key "~format" holds the format's number as text, and each id holds a message of
 * ovd.proto. Format 2 adds a checksum after each message, the key "~summary", and the witness file.
 */
#pragma once

#include "daemon/store/database.h"

#define DATABASE_FORMAT_KEY "~format"
#define DATABASE_SUMMARY_KEY "~summary"
#define DATABASE_FORMAT "2"

/*
 * Reads and verifies the whole database, and changes nothing. `found` gets each record in order of
 * id, but the records are valid only if the result is 0. If `found` is NULL, each record is also
 * looked up by key, which checks the pages that a write would use.
 */
typedef void database_reader(const char *id, const void *packed, size_t size);
int database_read(int folder, const struct store_kind *kind, database_reader *found,
                  struct database_state *state, struct error *err);

/*
 * Applies `changes` in one transaction, and syncs it. Fails unless the database still matches
 * `state`, which is then updated.
 */
int database_write(int folder, struct record_list changes, uint64_t writer,
                   struct database_state *state, struct error *err);

/*
 * Replaces the database with one that holds `records`. A crash leaves either the old or the new.
 * With `set_aside`, the old file is kept under another name.
 */
int database_replace(int folder, const struct store_kind *kind, struct record_list records,
                     uint64_t writer, bool set_aside, struct database_state *state,
                     struct error *err);
