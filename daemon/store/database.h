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
#include "daemon/store/store_kind.h"
#include "daemon/store/table.h"

#define ID_MIN_PREFIX_DIGITS 4 /* of the start of an id, where it names something to remove */

#define DATABASE_FILE "data.mdb"
#define DATABASE_WITNESS_FILE "data.witness"
#define DATABASE_SET_ASIDE_FORMAT "ovd-damaged-%u.mdb"

/* What the functions below mean by these codes. Their messages leave out the folder's path. */
#define DATABASE_ABSENT ERR_NOT_FOUND
#define DATABASE_DAMAGED ERR_INVALID
#define DATABASE_LATER_FORMAT ERR_VERSION
#define DATABASE_NO_ROOM ERR_LIMIT

struct summary {
    uint64_t origin;      /* random, and the same for a database's whole life */
    uint64_t serial;      /* rises with every write */
    uint64_t writer;      /* random, and the same for one daemon's writes */
    uint64_t transaction; /* LMDB's number for the commit that stored this */
    uint64_t count;       /* of records */
    uint64_t sum;         /* of their checksums, modulo 2^64 */
    uint64_t kind;        /* the number of its store_kind */
};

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
bool database_same_summary(const struct summary *a, const struct summary *b);
