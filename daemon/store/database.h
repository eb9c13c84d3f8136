/*
 * What the supervisor and the store's child both know about a database on disk.
 *
 * Each store has a folder with two files. data.mdb is an LMDB database, which only the child opens.
 * data.witness is a copy of the database's summary, written after each commit. The witness shows
 * when data.mdb has been removed, or replaced by an older copy.
 */
#pragma once

#include <sys/stat.h>

#include "base/error.h"
#include "daemon/store/store_kind.h"
#include "daemon/store/table.h"

#define ID_MIN_PREFIX_DIGITS 4 /* the shortest prefix of an id that can name what to remove */

#define DATABASE_FILE "data.mdb"
#define DATABASE_WITNESS_FILE "data.witness"
#define DATABASE_SET_ASIDE_FORMAT "ovd-damaged-%u.mdb"

/* The error codes of reading and writing a database. Their messages omit the folder's path. */
#define DATABASE_ABSENT ERR_NOT_FOUND
#define DATABASE_DAMAGED ERR_INVALID
#define DATABASE_LATER_FORMAT ERR_VERSION
#define DATABASE_NO_ROOM ERR_LIMIT

/* Identifies a database's contents at one commit. It is stored in the database and its witness. */
struct summary {
    uint64_t origin;      /* random, and fixed for the database's whole life */
    uint64_t serial;      /* increases with every write */
    uint64_t writer;      /* random; identifies the daemon that wrote last */
    uint64_t transaction; /* LMDB's number for the commit that stored this */
    uint64_t count;       /* the number of records */
    uint64_t sum;         /* the sum of their checksums, modulo 2^64 */
    uint64_t kind;        /* the number of its store_kind */
};

struct file_stamp {
    uint64_t device, inode, bytes, modified_ns, changed_ns;
};

/* The status of both files. It changes when anyone writes to, replaces or removes either one. */
struct database_stamp {
    struct file_stamp data, witness;
};

/* The state of a database after a read or a write. */
struct database_state {
    struct summary summary;
    struct database_stamp stamp;
    uint32_t format;
    uint32_t is_witnessed; /* the witness is intact, and matches the latest commit */
    uint32_t set_aside;    /* N if a damaged file was renamed to ovd-damaged-N.mdb, or else 0 */
};

/* Whether `text` has the form of a record's id: 16 lower-case hex digits. */
bool database_is_id(const char *text);

/* `folder` is relative to `parent`, as for openat. */
struct database_stamp database_stamp(int parent, const char *folder);
bool database_same_summary(const struct summary *a, const struct summary *b);
