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
 * Checks everything, and changes nothing. `found` gets each record in order of id, and they count
 * only if the result is 0. With NULL for it, each record is also looked up, as a write would.
 */
typedef void database_reader(const char *id, const void *packed, size_t size);
int database_read(int folder, const struct store_kind *kind, database_reader *found,
                  struct database_state *state, struct error *err);

/* All or nothing, and synced. The database must be as `state` says, which is then updated. */
int database_write(int folder, struct record_list changes, uint64_t writer,
                   struct database_state *state, struct error *err);

/* Puts a new database in place of whatever is there. A crash leaves the old one or the new. */
int database_replace(int folder, const struct store_kind *kind, struct record_list records,
                     uint64_t writer, bool set_aside, struct database_state *state,
                     struct error *err);
