#include "daemon/store/disk_copy.h"

#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/text.h"
#include "daemon/store/store_child.h"

/*
 * Damage to LMDB's list of free pages shows only once a write has overwritten a page in use. So a
 * small database is rewritten for its first change, and checked after each later one. Every
 * database is also checked at intervals.
 */
#define SMALL_BYTES (4 << 20)
#define CHECK_INTERVAL_MS (UINT64_C(10) * 60 * 1000)

static const struct record_list NO_RECORDS;

void disk_copy_init(struct disk_copy *disk, const char *state, const struct store_kind *kind)
{
    *disk = (struct disk_copy){.kind = kind,
                               .state = alloc_string(state),
                               .folder = alloc_format("%s/%s", state, kind->name),
                               .check_due_ns = clock_after_ms(CHECK_INTERVAL_MS)};
    randombytes_buf(&disk->writer, sizeof disk->writer);
    store_child_retain();
}

void disk_copy_clear(struct disk_copy *disk)
{
    store_child_release();
    table_clear(&disk->adopted);
    free(disk->folder);
    free(disk->state);
}

static struct store_request request_for(const struct disk_copy *disk, enum store_task task,
                                        struct folder_identity locked)
{
    struct store_request request = {
        .task = task, .locked = locked, .writer = disk->writer, .database = disk->known};

    getrlimit(RLIMIT_FSIZE, &request.file_size);
    text_copy(request.state, sizeof request.state, disk->state);
    text_copy(request.kind, sizeof request.kind, disk->kind->name);
    return request;
}

/* The child's error messages leave out the folder's path. */
static int prefix_folder(const struct disk_copy *disk, struct error *err)
{
    const char *separator = err->code == DATABASE_DAMAGED        ? " is damaged: "
                            : err->code == DATABASE_LATER_FORMAT ? " "
                                                                 : ": ";

    return error_set(err, err->code, "%s%s%s", disk->folder, separator, err->message);
}

int disk_copy_refuse(const struct disk_copy *disk, const char *why, struct error *err)
{
    return error_set(err, DATABASE_DAMAGED,
                     "%s is damaged: %s. Restore that folder from a backup, or move it away to "
                     "start with no %s%s",
                     disk->folder, why, disk->kind->name,
                     disk->kind == &store_denials
                         ? ", and bring them back with `ovctl import` of any node's export"
                         : "");
}

int disk_copy_load(struct disk_copy *disk, struct table *records, struct error *err)
{
    struct store_request request = request_for(disk, STORE_TASK_LOAD, (struct folder_identity){0});
    const char *name = disk->kind->name;
    struct database_state found;
    int rc = store_child_call(&request, NO_RECORDS, records, &found, err);

    if (!rc) {
        disk->known = found;
        disk->loaded = found.summary;
        return 0;
    }
    if (rc == DATABASE_ABSENT)
        return error_set(err, rc, "there are no stored %s in %s", name, disk->folder);
    return rc == DATABASE_DAMAGED ? disk_copy_refuse(disk, err->message, err)
                                  : prefix_folder(disk, err);
}

static bool is_untouched(const struct disk_copy *disk)
{
    struct database_stamp stamp = database_stamp(AT_FDCWD, disk->folder);

    return disk->known.format && memcmp(&stamp, &disk->known.stamp, sizeof stamp) == 0;
}

static bool is_current(const struct database_state *state)
{
    return state->format == 2 && state->is_witnessed;
}

static bool passes_check(struct disk_copy *disk, struct folder_identity locked)
{
    struct store_request request = request_for(disk, STORE_TASK_CHECK, locked);
    struct database_state found;
    struct error ignored;

    disk->check_due_ns = clock_after_ms(CHECK_INTERVAL_MS);
    return !store_child_call(&request, NO_RECORDS, NULL, &found, &ignored) && is_current(&found) &&
           database_same_summary(&found.summary, &disk->known.summary);
}

static int write_changes(struct disk_copy *disk, struct record_list changes,
                         struct folder_identity locked, struct error *err)
{
    struct store_request request = request_for(disk, STORE_TASK_WRITE, locked);
    int rc = store_child_call(&request, changes, NULL, &disk->known, err);

    for (size_t i = 0; i < changes.count; i++)
        table_free(&disk->adopted, table_take(&disk->adopted, changes.records[i]->id));
    if (rc == DATABASE_NO_ROOM)
        return prefix_folder(disk, err);
    return rc ? DISK_COPY_NEEDS_REWRITE : 0;
}

int disk_copy_update(struct disk_copy *disk, struct record_list changes, bool thorough,
                     struct error *err)
{
    struct folder_identity locked;
    int rc = state_lock_confirm(&locked, err);

    if (!changes.count && !thorough)
        store_child_end_if_idle();
    if (rc)
        return rc;
    if (!is_current(&disk->known) || !is_untouched(disk))
        return DISK_COPY_NEEDS_REWRITE;

    bool changes_small = changes.count && disk->known.stamp.data.bytes <= SMALL_BYTES;
    if (changes_small && !disk->has_tried_rewrite)
        return DISK_COPY_NEEDS_REWRITE;
    if (changes.count)
        rc = write_changes(disk, changes, locked, err);
    if (rc < 0)
        return rc;

    bool check = thorough || changes_small || clock_now_ns() >= disk->check_due_ns;
    if (!rc && (!check || passes_check(disk, locked)) && is_untouched(disk))
        return 0;
    disk->known.stamp = (struct database_stamp){0};
    disk->known.is_witnessed = false;
    return DISK_COPY_NEEDS_REWRITE;
}

/*
 * Saves the records of `found` that `own` lacks, and returns their count. Another daemon wrote them
 * and they may be bans, so a rewrite must not drop them.
 */
static size_t adopt(struct disk_copy *disk, struct record_list found, struct record_list own)
{
    size_t count = 0;

    for (size_t i = 0; i < found.count; i++) {
        const struct record *record = found.records[i];

        if (!table_find(own, record->id)) {
            free(table_put(&disk->adopted, record_new(record->id, record->packed, record->size)));
            count++;
        }
    }
    return count;
}

/*
 * Reads the database that is about to be replaced, and adopts any records of another daemon. `what`
 * gets a description for the operator, or an empty message if there is nothing to report.
 */
static int inspect(struct disk_copy *disk, struct record_list own, struct folder_identity locked,
                   struct error *what)
{
    struct store_request request = request_for(disk, STORE_TASK_LOAD, locked);
    struct database_state found;
    struct table records = {0};
    size_t adopted = 0;
    int rc = store_child_call(&request, NO_RECORDS, &records, &found, what);

    if (rc == DATABASE_ABSENT) {
        error_format(what, rc, "%s has gone", disk->folder);
        if (!disk->known.format)
            *what->message = '\0';
        return 0;
    }
    if (rc)
        return prefix_folder(disk, what);

    if (found.summary.writer != disk->writer &&
        !database_same_summary(&found.summary, &disk->loaded))
        adopted = adopt(disk, records.list, own);
    table_clear(&records);
    /* The database is intact, so it can still take changes if there is no room for a rewrite. */
    if (is_current(&found) && database_same_summary(&found.summary, &disk->known.summary))
        disk->known = found;
    if (adopted)
        error_format(what, 0,
                     "%s was replaced by one with %zu other %s, which are kept and count from the "
                     "next start",
                     disk->folder, adopted, disk->kind->name);
    else
        error_format(what, 0, "%s was not as this daemon left it", disk->folder);
    return 0;
}

/* Merges two lists in order of id. If both have an id, `own` wins. The caller frees the array. */
static struct record_list merge(struct record_list own, struct record_list others)
{
    struct record_list all = {alloc_zeroed(own.count + others.count + 1, sizeof(struct record *))};

    for (size_t i = 0, j = 0; i < own.count || j < others.count;) {
        int order = i == own.count      ? 1
                    : j == others.count ? -1
                                        : strcmp(own.records[i]->id, others.records[j]->id);
        all.records[all.count++] = order <= 0 ? own.records[i] : others.records[j];
        i += order <= 0;
        j += order >= 0;
    }
    return all;
}

static void describe_rewrite(const struct disk_copy *disk, const char *cause, size_t count,
                             char notice[ERROR_MESSAGE_BYTES])
{
    char set_aside[96] = "";
    struct error line;

    if (disk->known.set_aside)
        snprintf(set_aside, sizeof set_aside,
                 ", and the damaged file is set aside as " DATABASE_SET_ASIDE_FORMAT,
                 disk->known.set_aside);
    error_format(&line, 0, "%s. It is written anew with the %zu %s in memory%s", cause, count,
                 disk->kind->name, set_aside);
    text_copy(notice, ERROR_MESSAGE_BYTES, line.message);
}

int disk_copy_rewrite(struct disk_copy *disk, struct record_list records,
                      char notice[ERROR_MESSAGE_BYTES], struct error *err)
{
    struct folder_identity locked;
    struct database_state written;
    struct error cause = {0};

    *notice = '\0';
    disk->has_tried_rewrite = true;
    if (state_lock_confirm(&locked, err))
        return err->code;

    int rc = is_untouched(disk) ? 0 : inspect(disk, records, locked, &cause);
    if (rc && rc != DATABASE_DAMAGED)
        return error_set(err, rc, "%s", cause.message);

    struct store_request request = request_for(disk, STORE_TASK_REPLACE, locked);
    struct record_list all = merge(records, disk->adopted.list);
    request.set_aside = rc == DATABASE_DAMAGED;
    rc = store_child_call(&request, all, NULL, &written, err);
    free(all.records);
    if (rc)
        return prefix_folder(disk, err);
    disk->known = written;
    if (*cause.message)
        describe_rewrite(disk, cause.message, records.count, notice);
    if (!is_untouched(disk))
        return error_set(err, ERR_SYSTEM, "%s is being removed or replaced", disk->folder);
    return 0;
}
