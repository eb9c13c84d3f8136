#include "daemon/store/database.h"

#include <errno.h>
#include <fcntl.h>
#include <lmdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/log.h"

#define FORMAT_KEY "~format"
#define FORMAT "1"

/* Address space, not memory or disk. Reserving it all at once means the map never has to grow. */
#define MAP_BYTES ((size_t)16 << 30)
#define LOCK_FILE_BYTES 8192
#define PAGES_PER_RECORD 32 /* well over the most that one change can take */

struct database {
    char *folder;
    MDB_env *env;
    MDB_dbi table;
    MDB_txn *reader; /* reset between reads, so that it pins no pages */
};

static MDB_val text_value(const char *text)
{
    return (MDB_val){strlen(text), (void *)text};
}

bool database_is_id(const char *text)
{
    return strspn(text, "0123456789abcdef") == DENIAL_ID_BYTES - 1 && !text[DENIAL_ID_BYTES - 1];
}

/* LMDB maps its lock file, and touching a page that a full disk cannot back is a SIGBUS. */
static int reserve_lock_file(const char *folder)
{
    char *path = alloc_format("%s/lock.mdb", folder);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    int rc = fd < 0 ? errno : posix_fallocate(fd, 0, LOCK_FILE_BYTES);

    if (fd >= 0)
        close(fd);
    free(path);
    return rc;
}

/* A reader must not make the lock file, which the daemon's user might then be unable to open. */
static unsigned reader_flags(const char *folder)
{
    char *path = alloc_format("%s/lock.mdb", folder);
    unsigned flags = MDB_RDONLY | (access(path, W_OK) ? MDB_NOLOCK : 0);

    free(path);
    return flags;
}

static int open_environment(struct database *database, bool writable)
{
    int fd, rc = writable && mkdir(database->folder, 0700) && errno != EEXIST ? errno : 0;

    if (!rc && writable)
        rc = reserve_lock_file(database->folder);
    if (!rc)
        rc = mdb_env_create(&database->env);
    if (!rc)
        rc = mdb_env_set_mapsize(database->env, MAP_BYTES);
    if (!rc)
        rc = mdb_env_open(
            database->env, database->folder,
            MDB_NOTLS | MDB_NORDAHEAD | (writable ? 0 : reader_flags(database->folder)), 0600);
    if (!rc)
        rc = mdb_env_get_fd(database->env, &fd);
    if (!rc)
        fcntl(fd, F_SETFD, FD_CLOEXEC);
    return rc;
}

static size_t bytes_in_use(MDB_env *env, size_t spare_pages)
{
    MDB_envinfo info;
    MDB_stat pages;

    mdb_env_info(env, &info);
    mdb_env_stat(env, &pages);
    return (info.me_last_pgno + 1 + spare_pages) * pages.ms_psize;
}

/* A file cut short opens well, and is a SIGBUS on the first read past its end. */
static bool is_truncated(MDB_env *env, const char *data_path)
{
    size_t needed = bytes_in_use(env, 0);
    struct stat file;

    return stat(data_path, &file) == 0 && (size_t)file.st_size < needed;
}

static int check_format(struct database *database, struct error *err)
{
    MDB_val key = text_value(FORMAT_KEY), format;
    int rc = mdb_txn_begin(database->env, NULL, MDB_RDONLY, &database->reader);

    if (!rc)
        rc = mdb_dbi_open(database->reader, NULL, 0, &database->table);
    if (!rc)
        rc = mdb_get(database->reader, database->table, &key, &format);
    if (rc && rc != MDB_NOTFOUND)
        return error_set(err, ERR_SYSTEM, "%s: %s", database->folder, mdb_strerror(rc));
    if (!rc &&
        (format.mv_size != strlen(FORMAT) || memcmp(format.mv_data, FORMAT, format.mv_size) != 0))
        return error_set(err, ERR_VERSION,
                         "%s has format %.*s, from a later release: this one reads format " FORMAT,
                         database->folder, (int)format.mv_size, (const char *)format.mv_data);
    mdb_txn_reset(database->reader);
    return 0;
}

static int open_checked(struct database *database, bool writable, const char *data_path,
                        struct error *err)
{
    struct stat info;
    bool fresh = stat(data_path, &info) ? errno == ENOENT : info.st_size == 0;

    if (fresh && !writable)
        return error_set(err, ERR_NOT_FOUND, "there are no stored denials in %s", database->folder);

    if (fresh && access(data_path, F_OK) == 0)
        log_warn("%s is empty: starting afresh", data_path);

    int rc = open_environment(database, writable);
    if (rc && fresh)
        unlink(data_path);
    if (rc) {
        int code = fresh && (rc == ENOSPC || rc == EDQUOT) ? ERR_LIMIT : ERR_SYSTEM;
        return error_set(err, code, "%s: %s", database->folder, mdb_strerror(rc));
    }
    if (is_truncated(database->env, data_path))
        return error_set(err, ERR_SYSTEM, "%s has been cut short", data_path);
    return check_format(database, err);
}

int database_open(const char *folder, bool writable, struct database **opened, struct error *err)
{
    struct database *database = alloc_zeroed(1, sizeof *database);
    char *data_path = alloc_format("%s/data.mdb", folder);

    database->folder = alloc_string(folder);
    int rc = open_checked(database, writable, data_path, err);
    if (rc)
        database_close(database);
    else
        *opened = database;
    free(data_path);
    return rc;
}

void database_close(struct database *database)
{
    if (!database)
        return;
    if (database->reader)
        mdb_txn_abort(database->reader);
    if (database->env)
        mdb_env_close(database->env);
    free(database->folder);
    free(database);
}

static void end_read(struct database *database, int rc)
{
    if (rc && rc != MDB_NOTFOUND)
        log_error("cannot read %s: %s", database->folder, mdb_strerror(rc));
    mdb_txn_reset(database->reader);
}

void *database_get(struct database *database, const ProtobufCMessageDescriptor *type,
                   const char *id)
{
    MDB_val key = text_value(id), value;
    int rc = mdb_txn_renew(database->reader);

    if (!rc)
        rc = mdb_get(database->reader, database->table, &key, &value);
    void *message = rc ? NULL : protobuf_c_message_unpack(type, NULL, value.mv_size, value.mv_data);
    end_read(database, rc || message ? rc : MDB_CORRUPTED);
    return message;
}

bool database_seek(struct database *database, const char *from, char id[DENIAL_ID_BYTES])
{
    MDB_val key = text_value(from), value;
    MDB_cursor *cursor = NULL;
    int rc = mdb_txn_renew(database->reader);

    if (!rc)
        rc = mdb_cursor_open(database->reader, database->table, &cursor);
    if (!rc)
        rc = mdb_cursor_get(cursor, &key, &value, *from ? MDB_SET_RANGE : MDB_FIRST);

    /* The format's key sorts after every id. */
    bool found = !rc && key.mv_size == DENIAL_ID_BYTES - 1;
    if (found) {
        memcpy(id, key.mv_data, key.mv_size);
        id[key.mv_size] = '\0';
    }
    if (cursor)
        mdb_cursor_close(cursor);
    end_read(database, rc);
    return found;
}

/*
 * LMDB does not write pages that a transaction both takes and frees, so its file may end early, and
 * look cut short. Sizing the file ahead of each commit keeps the two cases apart.
 */
static int size_file(MDB_env *env, size_t spare_pages)
{
    int fd, rc = mdb_env_get_fd(env, &fd);

    return rc ? rc : ftruncate(fd, (off_t)bytes_in_use(env, spare_pages)) ? errno : 0;
}

static int apply(MDB_txn *txn, MDB_dbi table, const struct record *record)
{
    MDB_val key = text_value(record->id), value = {record->size, record->packed};
    int rc =
        record->packed ? mdb_put(txn, table, &key, &value, 0) : mdb_del(txn, table, &key, NULL);

    return rc == MDB_NOTFOUND ? 0 : rc;
}

int database_write(struct database *database, const struct record *records, size_t count,
                   struct error *err)
{
    MDB_val key = text_value(FORMAT_KEY), format = text_value(FORMAT);
    MDB_txn *txn = NULL;

    /* An offline reader that was killed would pin old pages for good. */
    mdb_reader_check(database->env, NULL);
    int rc = mdb_txn_begin(database->env, NULL, 0, &txn);
    if (!rc)
        rc = size_file(database->env, (count + 4) * PAGES_PER_RECORD);
    if (!rc)
        rc = mdb_put(txn, database->table, &key, &format, 0);
    for (size_t i = 0; !rc && i < count; i++)
        rc = apply(txn, database->table, &records[i]);
    if (!rc)
        rc = mdb_txn_commit(txn);
    else if (txn)
        mdb_txn_abort(txn);
    size_file(database->env, 0);
    return rc ? error_set(err, ERR_SYSTEM, "%s: %s", database->folder, mdb_strerror(rc)) : 0;
}
