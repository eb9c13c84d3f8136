/* Reads a database of format 1 or 2, and checks it for damage. */
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/roles/store/database_io.h"
#include "daemon/roles/store/transaction.h"

#define FORMAT_1_LOCK_FILE "lock.mdb"
#define MAX_FORMAT_DIGITS 6

#define damaged(err, ...) error_set(err, DATABASE_DAMAGED, __VA_ARGS__)

struct reading {
    struct transaction transaction;
    const struct store_kind *kind;
    database_reader *found;
    struct database_state *state;
    uint64_t count, sum;
};

static bool has_file(int folder, const char *name)
{
    struct stat info;

    return fstatat(folder, name, &info, AT_SYMLINK_NOFOLLOW) == 0;
}

static int check_file(int folder, struct error *err)
{
    int fd = openat(folder, DATABASE_FILE, O_RDONLY | O_CLOEXEC | O_NONBLOCK), rc = 0;
    struct stat info;

    if (fd < 0 && errno == ENOENT) {
        if (has_file(folder, DATABASE_WITNESS_FILE) || has_file(folder, FORMAT_1_LOCK_FILE) ||
            has_file(folder, DATABASE_FILE))
            return damaged(err, DATABASE_FILE " is missing");
        return error_set(err, DATABASE_ABSENT, "it holds no database");
    }
    if (fd < 0 || fstat(fd, &info))
        rc = error_set(err, ERR_SYSTEM, DATABASE_FILE ": %m");
    else if (!S_ISREG(info.st_mode))
        rc = damaged(err, DATABASE_FILE " is not a regular file");
    else if (!info.st_size)
        rc = damaged(err, DATABASE_FILE " is empty");
    if (fd >= 0)
        close(fd);
    return rc;
}

/* Returns 0 if the value is not a number. */
static uint32_t parse_format(MDB_val value)
{
    char text[MAX_FORMAT_DIGITS + 1] = "";

    if (value.mv_size > MAX_FORMAT_DIGITS)
        return 0;
    memcpy(text, value.mv_data, value.mv_size);
    return strspn(text, "0123456789") == value.mv_size ? (uint32_t)strtoul(text, NULL, 10) : 0;
}

static int check_kind(const struct reading *reading, struct error *err)
{
    const struct store_kind *kind = store_kind_by_number(reading->state->summary.kind);

    if (kind == reading->kind)
        return 0;
    return damaged(err, DATABASE_FILE " is a database of %s, not of %s",
                   kind ? kind->name : "another kind", reading->kind->name);
}

static int read_format(struct reading *reading, struct error *err)
{
    const struct transaction *transaction = &reading->transaction;
    struct database_state *state = reading->state;
    bool has_summary = transaction_get_summary(transaction, &state->summary);
    size_t commit = mdb_txn_id(transaction->txn);
    MDB_val value;

    if (transaction_get(transaction, DATABASE_FORMAT_KEY, &value) == 0)
        state->format = parse_format(value);
    else if (commit == 0) /* format 1 stored its number only with the first record */
        state->format = 1;

    if (state->format == 2)
        return has_summary ? check_kind(reading, err)
                           : damaged(err, "its summary is missing or wrong");
    /* If the latest commit wrote a summary, the format is 2, and any other number is damage. */
    if (!state->format || (has_summary && state->summary.transaction == commit))
        return damaged(err, "its format's number is missing or wrong");
    if (state->format == 1)
        return 0;
    return error_set(err, DATABASE_LATER_FORMAT,
                     "has format %u, from a later release: this one reads format " DATABASE_FORMAT,
                     state->format);
}

static bool has_id(const ProtobufCMessage *message, const char *id)
{
    const ProtobufCFieldDescriptor *field =
        protobuf_c_message_descriptor_get_field_by_name(message->descriptor, "id");

    if (message->descriptor == &ovd__event__descriptor)
        return ((const Ovd__Event *)message)->serial == strtoull(id, NULL, 16);
    return !field || strcmp(*(char *const *)((const char *)message + field->offset), id) == 0;
}

/*
 * Format 1 has no checksums, so check that the record unpacks and has its own id. Zeroed bytes
 * inside a string show up as a message that packs to a smaller size.
 */
static bool is_plausible(const struct store_kind *kind, const char *id, MDB_val value)
{
    ProtobufCMessage *message =
        protobuf_c_message_unpack(kind->type, NULL, value.mv_size, value.mv_data);
    bool plausible = message && database_is_id(id) && has_id(message, id) &&
                     protobuf_c_message_get_packed_size(message) == value.mv_size;

    if (message)
        protobuf_c_message_free_unpacked(message, NULL);
    return plausible;
}

static bool take_record(struct reading *reading, const char *id, MDB_val value)
{
    bool has_checksum = reading->state->format == 2;
    uint64_t stored = 0;
    MDB_val again;

    if (value.mv_size > reading->state->stamp.data.bytes ||
        (has_checksum && value.mv_size < sizeof stored))
        return false;
    if (has_checksum) {
        value.mv_size -= sizeof stored;
        memcpy(&stored, (const char *)value.mv_data + value.mv_size, sizeof stored);
    }

    uint64_t checksum = summary_checksum(id, value.mv_data, value.mv_size);
    if (has_checksum ? checksum != le64toh(stored) : !is_plausible(reading->kind, id, value))
        return false;
    reading->count++;
    reading->sum += checksum;
    if (!reading->found)
        return !transaction_get(&reading->transaction, id, &again) &&
               again.mv_data == value.mv_data;
    reading->found(id, value.mv_data, value.mv_size);
    return true;
}

/* Reads every record. Keys must be in ascending order, which also ends a loop in damaged pages. */
static int walk(struct reading *reading, MDB_cursor *cursor, struct error *err)
{
    char id[STORE_ID_BYTES] = "";
    size_t other_keys = 0;
    MDB_val key, value;
    MDB_stat tree;
    int rc;

    while (!(rc = mdb_cursor_get(cursor, &key, &value, MDB_NEXT))) {
        if (key.mv_size != STORE_ID_DIGITS) {
            /* Besides ids, format 1 has the key "~format", and format 2 also "~summary". */
            if (++other_keys > reading->state->format)
                return damaged(err, "it has a key that is no id");
            continue;
        }
        if (memcmp(key.mv_data, id, STORE_ID_DIGITS) <= 0 ||
            memchr(key.mv_data, 0, STORE_ID_DIGITS))
            return damaged(err, "its records are out of order");
        memcpy(id, key.mv_data, STORE_ID_DIGITS);
        if (!take_record(reading, id, value))
            return damaged(err, "record %" PRIu64 " fails its check", reading->count + 1);
    }
    if (rc != MDB_NOTFOUND ||
        (rc = mdb_stat(reading->transaction.txn, reading->transaction.table, &tree)))
        return damaged(err, "%s", mdb_strerror(rc));
    if (tree.ms_entries != reading->count + other_keys)
        return damaged(err, "it has lost or gained records");
    return 0;
}

static int read_records(struct reading *reading, struct error *err)
{
    struct summary *summary = &reading->state->summary;
    MDB_cursor *cursor;
    int rc = mdb_cursor_open(reading->transaction.txn, reading->transaction.table, &cursor);

    if (rc)
        return damaged(err, "%s", mdb_strerror(rc));
    rc = walk(reading, cursor, err);
    mdb_cursor_close(cursor);
    if (reading->state->format == 1)
        *summary = (struct summary){.count = reading->count, .sum = reading->sum};
    if (!rc && (summary->count != reading->count || summary->sum != reading->sum))
        return damaged(err, "its records do not match their summary");
    return rc;
}

/*
 * The witness is written after each commit. So a crash can leave the database newer than its
 * witness, but a database that is older has lost a write.
 */
static int check_witness(int folder, struct database_state *state, struct error *err)
{
    const struct summary *summary = &state->summary;
    struct summary witness;

    if (!summary_read_witness(folder, &witness))
        return 0;
    state->is_witnessed = database_same_summary(summary, &witness);
    if (state->is_witnessed ||
        (summary->origin == witness.origin && summary->serial > witness.serial))
        return 0;
    return damaged(err, DATABASE_FILE " is not the one last written (to accept it without the "
                                      "latest changes, remove " DATABASE_WITNESS_FILE ")");
}

int database_read(int folder, const struct store_kind *kind, database_reader *found,
                  struct database_state *state, struct error *err)
{
    struct reading reading = {.kind = kind, .found = found, .state = state};

    *state = (struct database_state){.stamp = database_stamp(folder, ".")};
    if (check_file(folder, err))
        return err->code;

    int rc = transaction_begin(&reading.transaction, folder, DATABASE_FILE, MDB_RDONLY);
    rc = rc ? damaged(err, "%s", mdb_strerror(rc)) : read_format(&reading, err);
    if (!rc)
        rc = read_records(&reading, err);
    transaction_end(&reading.transaction);
    return rc ? rc : check_witness(folder, state, err);
}
