/*
 * A store's folder on disk. Damage can crash or hang LMDB, so whatever here takes a folder's
 * descriptor is for the store's child process alone.
 *
 * data.mdb is an LMDB database. Its key "~format" holds the format's number as text, and each id
 * holds a message of ovd.proto. Format 2 adds a checksum after each message, the key "~summary",
 * and the file data.witness, a copy of the summary that is written after each commit. The witness
 * shows when data.mdb has gone, or has gone back to an earlier commit.
 */
#pragma once

#include <sys/stat.h>

#include "base/error.h"
#include "daemon/roles/store/summary.h"
#include "daemon/store/store_kind.h"
#include "daemon/store/table.h"

#define ID_MIN_PREFIX_DIGITS 4 /* of the start of an id, where it names something to remove */

#define DATABASE_FILE "data.mdb"
#define DATABASE_WITNESS_FILE "data.witness"
#define DATABASE_SET_ASIDE_FORMAT "ovd-damaged-%u.mdb"
#define DATABASE_MAX_SET_ASIDE 3
#define DATABASE_FORMAT_KEY "~format"
#define DATABASE_SUMMARY_KEY "~summary"
#define DATABASE_FORMAT "2"

/* What the functions below mean by these codes. Their messages leave out the folder's path. */
#define DATABASE_ABSENT ERR_NOT_FOUND
#define DATABASE_DAMAGED ERR_INVALID
#define DATABASE_LATER_FORMAT ERR_VERSION
#define DATABASE_NO_ROOM ERR_LIMIT

struct file_stamp {
    uint64_t device, inode, bytes, modified_ns, changed_ns;
};

/* Changes when anyone writes to, replaces or removes either file. */
struct database_stamp {
    struct file_stamp data, witness;
};

/* How a database was found or left. */
struct database_state {
    struct summary summary;
    struct database_stamp stamp;
    uint32_t format;
    uint32_t is_witnessed; /* the witness is whole, and of the latest commit */
    uint32_t set_aside;    /* the number in the name that a damaged file was given, or 0 */
};

bool database_is_id(const char *text);

/* `folder` is relative to `parent`, as for openat. */
struct database_stamp database_stamp(int parent, const char *folder);
bool database_same_stamp(const struct database_stamp *a, const struct database_stamp *b);

/* False if the witness is missing or damaged. */
bool database_read_witness(int folder, struct summary *witness);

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
