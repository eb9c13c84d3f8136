/* Writes changes to a database of format 2, and creates new databases. */
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "daemon/roles/store/database_io.h"
#include "daemon/roles/store/transaction.h"

#define DRAFT_FILE "ovd-draft.tmp"
#define MAX_SET_ASIDE_FILES 3

/* `rc` is an errno value or an LMDB error code. */
static int lmdb_error(int rc, struct error *err)
{
    int code = rc == ENOSPC || rc == EDQUOT ? DATABASE_NO_ROOM : ERR_SYSTEM;

    return error_set(err, code, "%s", mdb_strerror(rc));
}

static int put_record(const struct transaction *transaction, const struct record *record,
                      unsigned flags, struct summary *summary)
{
    uint64_t checksum = summary_checksum(record->id, record->packed, record->size);
    uint64_t stored = htole64(checksum);
    MDB_val key = transaction_text(record->id), value = {record->size + sizeof stored};
    int rc = mdb_put(transaction->txn, transaction->table, &key, &value, MDB_RESERVE | flags);

    if (rc)
        return rc;
    memcpy(value.mv_data, record->packed, record->size);
    memcpy((char *)value.mv_data + record->size, &stored, sizeof stored);
    summary->count++;
    summary->sum += checksum;
    return 0;
}

static int apply(const struct transaction *transaction, const struct record *change,
                 struct summary *summary)
{
    MDB_val key = transaction_text(change->id), earlier;
    uint64_t stored;
    int rc = transaction_get(transaction, change->id, &earlier);

    if (rc == MDB_NOTFOUND)
        return change->is_removal ? 0 : put_record(transaction, change, 0, summary);
    if (rc || earlier.mv_size < sizeof stored)
        return rc ? rc : MDB_CORRUPTED;
    memcpy(&stored, (const char *)earlier.mv_data + earlier.mv_size - sizeof stored, sizeof stored);
    summary->count--;
    summary->sum -= le64toh(stored);
    return change->is_removal ? mdb_del(transaction->txn, transaction->table, &key, NULL)
                              : put_record(transaction, change, 0, summary);
}

static int put_value(const struct transaction *transaction, const char *name, MDB_val value)
{
    MDB_val key = transaction_text(name);

    return mdb_put(transaction->txn, transaction->table, &key, &value, 0);
}

static int commit(struct transaction *transaction, uint64_t writer, struct summary *summary)
{
    uint8_t packed[SUMMARY_BYTES];

    summary->serial++;
    summary->writer = writer;
    summary->transaction = mdb_txn_id(transaction->txn);
    summary_pack(summary, packed);
    int rc = put_value(transaction, DATABASE_SUMMARY_KEY, (MDB_val){sizeof packed, packed});
    return rc ? rc : transaction_commit(transaction);
}

/*
 * Overwrites the witness in place, which needs no free space. If a crash tears the write, the
 * checksum fails and the witness is treated as missing.
 */
static int write_witness(int folder, const struct summary *summary)
{
    uint8_t packed[SUMMARY_BYTES];
    int fd = openat(folder, DATABASE_WITNESS_FILE,
                    O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);

    if (fd < 0)
        return errno;
    summary_pack(summary, packed);
    int rc =
        file_write_all(fd, packed, sizeof packed) || ftruncate(fd, sizeof packed) || fdatasync(fd)
            ? errno
            : 0;
    close(fd);
    return rc;
}

int database_write(int folder, struct record_list changes, uint64_t writer,
                   struct database_state *state, struct error *err)
{
    struct transaction transaction = {0};
    struct summary summary = {0};

    /* Check that the file exists, since LMDB would silently create an empty one. */
    int rc = faccessat(folder, DATABASE_FILE, F_OK, 0)
                 ? errno
                 : transaction_begin(&transaction, folder, DATABASE_FILE, MDB_NORDAHEAD);
    if (!rc && !(transaction_get_summary(&transaction, &summary) &&
                 database_same_summary(&summary, &state->summary)))
        rc = MDB_CORRUPTED;
    for (size_t i = 0; !rc && i < changes.count; i++)
        rc = apply(&transaction, changes.records[i], &summary);

    /* Changes that cancel out succeed even on a full disk. */
    bool differs = !rc && !database_same_summary(&summary, &state->summary);
    if (differs)
        rc = commit(&transaction, writer, &summary);
    transaction_end(&transaction);
    if (differs && !rc) {
        state->summary = summary;
        rc = write_witness(folder, &summary);
    }
    /* Remove any draft that a crash in database_replace left behind. */
    unlinkat(folder, DRAFT_FILE, 0);
    state->stamp = database_stamp(folder, ".");
    return rc ? lmdb_error(rc, err) : 0;
}

static int write_draft(int folder, struct record_list records, uint64_t writer,
                       struct summary *summary)
{
    struct transaction transaction;
    int rc = transaction_begin(&transaction, folder, DRAFT_FILE, MDB_NOSYNC);

    for (size_t i = 0; !rc && i < records.count; i++)
        rc = put_record(&transaction, records.records[i], MDB_APPEND, summary);
    if (!rc)
        rc = put_value(&transaction, DATABASE_FORMAT_KEY, transaction_text(DATABASE_FORMAT));
    if (!rc)
        rc = commit(&transaction, writer, summary);
    if (!rc)
        rc = mdb_env_sync(transaction.env, 1);
    transaction_end(&transaction);
    return rc;
}

/* Renames the damaged file to the first free numbered name, or over the last if all are taken. */
static int set_file_aside(int folder, uint32_t *number)
{
    char name[32];
    struct stat info;

    do
        snprintf(name, sizeof name, DATABASE_SET_ASIDE_FORMAT, ++*number);
    while (*number < MAX_SET_ASIDE_FILES && !fstatat(folder, name, &info, AT_SYMLINK_NOFOLLOW));
    if (renameat(folder, DATABASE_FILE, folder, name) == 0)
        return 0;
    *number = 0;
    return errno == ENOENT ? 0 : errno;
}

int database_replace(int folder, const struct store_kind *kind, struct record_list records,
                     uint64_t writer, bool set_aside, struct database_state *state,
                     struct error *err)
{
    struct summary witness = {0};

    /*
     * Keep the old witness's origin and serial. The new database then passes its check even if a
     * crash comes before the new witness is written.
     */
    if (!summary_read_witness(folder, &witness))
        randombytes_buf(&witness.origin, sizeof witness.origin);
    *state =
        (struct database_state){.summary = {witness.origin, witness.serial, .kind = kind->number},
                                .format = 2,
                                .is_witnessed = true};

    unlinkat(folder, DRAFT_FILE, 0);
    int rc = write_draft(folder, records, writer, &state->summary);
    if (!rc && set_aside)
        rc = set_file_aside(folder, &state->set_aside);
    if (!rc && (renameat(folder, DRAFT_FILE, folder, DATABASE_FILE) || fsync(folder)))
        rc = errno;
    if (!rc)
        rc = write_witness(folder, &state->summary);
    unlinkat(folder, DRAFT_FILE, 0);
    state->stamp = database_stamp(folder, ".");
    return rc ? lmdb_error(rc, err) : 0;
}
