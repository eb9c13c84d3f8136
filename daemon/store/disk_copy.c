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
 * small database is written anew for its first change, and checked after each later one. Every
 * database is checked at intervals.
 */
#define SMALL_BYTES (4 << 20)
#define CHECK_INTERVAL_MS (UINT64_C(10) * 60 * 1000)

static const struct record_list NO_RECORDS;

void replica_init(struct replica *replica, const char *state, const struct store_kind *kind)
{
    *replica = (struct replica){.kind = kind,
                                .state = alloc_string(state),
                                .folder = alloc_format("%s/%s", state, kind->name),
                                .check_due_ns = clock_after_ms(CHECK_INTERVAL_MS)};
    randombytes_buf(&replica->writer, sizeof replica->writer);
    process_retain();
}

void replica_clear(struct replica *replica)
{
    process_release();
    table_clear(&replica->adopted);
    free(replica->folder);
    free(replica->state);
}

static struct process_request request_for(const struct replica *replica, enum process_task task,
                                          struct folder_identity locked)
{
    struct process_request request = {
        .task = task, .locked = locked, .writer = replica->writer, .database = replica->known};

    getrlimit(RLIMIT_FSIZE, &request.file_size);
    text_copy(request.state, sizeof request.state, replica->state);
    text_copy(request.kind, sizeof request.kind, replica->kind->name);
    return request;
}

/* Puts the folder's path before a message of the child's. */
static int name_folder(const struct replica *replica, struct error *err)
{
    const char *joint = err->code == DATABASE_DAMAGED        ? " is damaged: "
                        : err->code == DATABASE_LATER_FORMAT ? " "
                                                             : ": ";

    return error_set(err, err->code, "%s%s%s", replica->folder, joint, err->message);
}

int replica_refuse(const struct replica *replica, const char *why, struct error *err)
{
    return error_set(err, DATABASE_DAMAGED,
                     "%s is damaged: %s. Restore that folder from a backup, or move it away to "
                     "start with no %s%s",
                     replica->folder, why, replica->kind->name,
                     replica->kind == &store_denials
                         ? ", and bring them back with `ovctl import` of any node's export"
                         : "");
}

int replica_load(struct replica *replica, struct table *records, struct error *err)
{
    struct process_request request =
        request_for(replica, PROCESS_LOAD, (struct folder_identity){0});
    const char *name = replica->kind->name;
    struct database_state found;
    int rc = process_call(&request, NO_RECORDS, records, &found, err);

    if (!rc) {
        replica->known = found;
        replica->loaded = found.summary;
        return 0;
    }
    if (rc == DATABASE_ABSENT)
        return error_set(err, rc, "there are no stored %s in %s", name, replica->folder);
    return rc == DATABASE_DAMAGED ? replica_refuse(replica, err->message, err)
                                  : name_folder(replica, err);
}

static bool is_untouched(const struct replica *replica)
{
    struct database_stamp stamp = database_stamp(AT_FDCWD, replica->folder);

    return replica->known.format && database_same_stamp(&stamp, &replica->known.stamp);
}

static bool is_current(const struct database_state *state)
{
    return state->format == 2 && state->is_witnessed;
}

static bool passes_check(struct replica *replica, struct folder_identity locked)
{
    struct process_request request = request_for(replica, PROCESS_CHECK, locked);
    struct database_state found;
    struct error ignored;

    replica->check_due_ns = clock_after_ms(CHECK_INTERVAL_MS);
    return !process_call(&request, NO_RECORDS, NULL, &found, &ignored) && is_current(&found) &&
           summary_equal(&found.summary, &replica->known.summary);
}

static int write_changes(struct replica *replica, struct record_list changes,
                         struct folder_identity locked, struct error *err)
{
    struct process_request request = request_for(replica, PROCESS_WRITE, locked);
    int rc = process_call(&request, changes, NULL, &replica->known, err);

    for (size_t i = 0; i < changes.count; i++)
        table_free(&replica->adopted, table_take(&replica->adopted, changes.records[i]->id));
    if (rc == DATABASE_NO_ROOM)
        return name_folder(replica, err);
    return rc ? REPLICA_NEEDS_REWRITE : 0;
}

int replica_update(struct replica *replica, struct record_list changes, bool thorough,
                   struct error *err)
{
    struct folder_identity locked;
    int rc = state_lock_confirm(&locked, err);

    if (!changes.count && !thorough)
        process_end_if_idle();
    if (rc)
        return rc;
    if (!is_current(&replica->known) || !is_untouched(replica))
        return REPLICA_NEEDS_REWRITE;

    bool changes_small = changes.count && replica->known.stamp.data.bytes <= SMALL_BYTES;
    if (changes_small && !replica->has_tried_rewrite)
        return REPLICA_NEEDS_REWRITE;
    if (changes.count)
        rc = write_changes(replica, changes, locked, err);
    if (rc < 0)
        return rc;

    bool check = thorough || changes_small || clock_now_ns() >= replica->check_due_ns;
    if (!rc && (!check || passes_check(replica, locked)) && is_untouched(replica))
        return 0;
    replica->known.stamp = (struct database_stamp){0};
    replica->known.is_witnessed = false;
    return REPLICA_NEEDS_REWRITE;
}

/* Records that another daemon wrote may be bans too, so they are not written over. */
static size_t adopt(struct replica *replica, struct record_list found, struct record_list own)
{
    size_t count = 0;

    for (size_t i = 0; i < found.count; i++) {
        const struct record *record = found.records[i];

        if (!table_find(own, record->id)) {
            free(
                table_put(&replica->adopted, record_new(record->id, record->packed, record->size)));
            count++;
        }
    }
    return count;
}

/* Finds out what is about to be replaced. `what` gets it in words, or stays empty. */
static int inspect(struct replica *replica, struct record_list own, struct folder_identity locked,
                   struct error *what)
{
    struct process_request request = request_for(replica, PROCESS_LOAD, locked);
    struct database_state found;
    struct table records = {0};
    size_t adopted = 0;
    int rc = process_call(&request, NO_RECORDS, &records, &found, what);

    if (rc == DATABASE_ABSENT) {
        error_format(what, rc, "%s has gone", replica->folder);
        if (!replica->known.format)
            *what->message = '\0';
        return 0;
    }
    if (rc)
        return name_folder(replica, what);

    if (found.summary.writer != replica->writer && !summary_equal(&found.summary, &replica->loaded))
        adopted = adopt(replica, records.list, own);
    table_clear(&records);
    /* If there turns out to be no room for a second copy, this one can still take changes. */
    if (is_current(&found) && summary_equal(&found.summary, &replica->known.summary))
        replica->known = found;
    if (adopted)
        error_format(what, 0,
                     "%s was replaced by one with %zu other %s, which are kept and count from the "
                     "next start",
                     replica->folder, adopted, replica->kind->name);
    else
        error_format(what, 0, "%s was not as this daemon left it", replica->folder);
    return 0;
}

/* In order of id. Where both have an id, the record is that of `own`. The caller frees the array.
 */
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

static void tell(const struct replica *replica, const char *cause, size_t count,
                 char news[ERROR_MESSAGE_BYTES])
{
    char set_aside[96] = "";
    struct error line;

    if (replica->known.set_aside)
        snprintf(set_aside, sizeof set_aside,
                 ", and the damaged file is set aside as " DATABASE_SET_ASIDE_FORMAT,
                 replica->known.set_aside);
    error_format(&line, 0, "%s. It is written anew with the %zu %s in memory%s", cause, count,
                 replica->kind->name, set_aside);
    text_copy(news, ERROR_MESSAGE_BYTES, line.message);
}

int replica_rewrite(struct replica *replica, struct record_list records,
                    char news[ERROR_MESSAGE_BYTES], struct error *err)
{
    struct folder_identity locked;
    struct database_state written;
    struct error cause = {0};

    *news = '\0';
    replica->has_tried_rewrite = true;
    if (state_lock_confirm(&locked, err))
        return err->code;

    int rc = is_untouched(replica) ? 0 : inspect(replica, records, locked, &cause);
    if (rc && rc != DATABASE_DAMAGED)
        return error_set(err, rc, "%s", cause.message);

    struct process_request request = request_for(replica, PROCESS_REPLACE, locked);
    struct record_list all = merge(records, replica->adopted.list);
    request.set_aside = rc == DATABASE_DAMAGED;
    rc = process_call(&request, all, NULL, &written, err);
    free(all.records);
    if (rc)
        return name_folder(replica, err);
    replica->known = written;
    if (*cause.message)
        tell(replica, cause.message, records.count, news);
    if (!is_untouched(replica))
        return error_set(err, ERR_SYSTEM, "%s is being removed or replaced", replica->folder);
    return 0;
}
