#include "daemon/state.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/log.h"
#include "daemon/children/scratch.h"
#include "daemon/common/event.h"
#include "daemon/store/cache.h"
#include "daemon/store/state_lock.h"

static void on_store_written(void *dispatcher)
{
    dispatcher_wake(dispatcher);
}

static int open_stores(struct daemon *daemon, struct error *err)
{
    struct dispatcher *dispatcher = &daemon->dispatcher;
    const struct {
        const struct store_kind *kind;
        struct store **user;
    } stores[DAEMON_STORES] = {
        {&store_denials, &dispatcher->denylist.store}, {&store_proofs, &dispatcher->proofs},
        {&store_faults, &dispatcher->faults.store},    {&store_events, &daemon->journal.store},
        {&store_shapes, &daemon->activity.store},
    };

    for (size_t i = 0; i < ARRAY_COUNT(stores); i++) {
        if (store_open(dispatcher->loop, daemon->state_folder, stores[i].kind, on_store_written,
                       dispatcher, &daemon->stores[i], err))
            return err->code;
        *stores[i].user = daemon->stores[i];
    }
    return 0;
}

/*
 * Whether the other databases show that this one has existed. A first start makes all five before
 * it stores a record. A seeded folder has records before that, but none of events, and no faults.
 */
static bool has_existed(const struct daemon *daemon, const struct store *store)
{
    if (store == daemon->dispatcher.faults.store)
        return store_found(daemon->journal.store) == STORE_FOUND_USED;
    for (size_t i = 0; i < DAEMON_STORES; i++) {
        if (store_found(daemon->stores[i]) == STORE_FOUND_USED)
            return true;
    }
    return false;
}

/*
 * A folder with no database may be from a first start that crashed. But that start completes
 * events/ before it makes another folder, so if both are empty, they have been emptied.
 */
static int refuse_if_emptied(const struct daemon *daemon, const struct store *store, bool had_lock,
                             struct error *err)
{
    bool all_emptied = had_lock && store_found(daemon->journal.store) == STORE_FOUND_NO_DATABASE;

    if (store_found(store) == STORE_FOUND_NO_DATABASE &&
        (all_emptied || has_existed(daemon, store)))
        return store_refuse(store, DATABASE_FILE " is missing", err);
    return 0;
}

static void warn_if_removed(const struct daemon *daemon, const struct store *store,
                            const struct store_kind *kind)
{
    if (store_found(store) == STORE_FOUND_NO_FOLDER && has_existed(daemon, store))
        log_event("warning", EVENT_STATE, kind->name,
                  "%s/%s has gone since the last start, so this one begins with no %s",
                  daemon->state_folder, kind->name, kind->name);
}

static bool has_lock_file(const char *state)
{
    char *path = alloc_format("%s/lock", state);
    bool exists = access(path, F_OK) == 0;

    free(path);
    return exists;
}

/* If something that is not a folder has the name tmp, it is the user's, and stays. */
static char *choose_scratch_folder(const char *state)
{
    char *folder = alloc_format("%s/tmp", state);
    struct stat info;

    if (lstat(folder, &info) == 0 && (stat(folder, &info) || !S_ISDIR(info.st_mode)))
        folder[strlen(state)] = '\0';
    return folder;
}

int state_open(struct daemon *daemon, struct error *err)
{
    struct dispatcher *dispatcher = &daemon->dispatcher;
    bool had_lock = has_lock_file(daemon->state_folder);
    int rc = state_lock_take(daemon->state_folder, err);

    daemon->scratch_folder = choose_scratch_folder(daemon->state_folder);
    dispatcher->cache_folder = alloc_format("%s/cache", daemon->state_folder);
    dispatcher->archive =
        (struct archive){dispatcher->loop, alloc_format("%s/" ARCHIVE_FOLDER, daemon->state_folder),
                         on_store_written, dispatcher};
    if (!rc)
        rc = open_stores(daemon, err);
    if (!rc)
        rc = refuse_if_emptied(daemon, dispatcher->denylist.store, had_lock, err);
    if (!rc)
        rc = refuse_if_emptied(daemon, dispatcher->faults.store, had_lock, err);
    if (!rc) {
        scratch_sweep(daemon->scratch_folder);
        cache_sweep(dispatcher->cache_folder);
    }
    return rc;
}

void state_watch(struct daemon *daemon)
{
    /* First, since mending any other store is an event. */
    store_watch(daemon->journal.store);
    for (size_t i = 0; i < DAEMON_STORES; i++)
        store_watch(daemon->stores[i]);
    warn_if_removed(daemon, daemon->dispatcher.denylist.store, &store_denials);
    warn_if_removed(daemon, daemon->dispatcher.faults.store, &store_faults);
}

void state_close(struct daemon *daemon)
{
    while (archive_busy_until_ns(&daemon->dispatcher.archive))
        uv_run(daemon->dispatcher.loop, UV_RUN_ONCE);
    for (size_t i = DAEMON_STORES; i-- > 0;)
        store_close(daemon->stores[i]);
}
