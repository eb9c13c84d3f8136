#include "daemon/state.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/log.h"
#include "daemon/children/scratch.h"
#include "daemon/common/event.h"
#include "daemon/store/cache.h"
#include "daemon/store/state_lock.h"

static void on_store_written(void *dispatcher)
{
    dispatcher_wake(dispatcher);
}

static int open_stores(struct monitor *monitor, struct error *err)
{
    struct dispatcher *dispatcher = monitor->dispatcher;
    const struct {
        const struct store_kind *kind;
        struct store **user;
    } stores[MONITOR_STORES] = {
        {&store_denials, &dispatcher->denylist.store}, {&store_proofs, &dispatcher->proofs},
        {&store_faults, &dispatcher->faults.store},    {&store_events, &monitor->journal.store},
        {&store_shapes, &monitor->activity.store},
    };

    for (size_t i = 0; i < ARRAY_COUNT(stores); i++) {
        if (store_open(dispatcher->loop, monitor->state_folder, stores[i].kind, on_store_written,
                       dispatcher, &monitor->stores[i], err))
            return err->code;
        *stores[i].user = monitor->stores[i];
    }
    return 0;
}

/*
 * Whether the other databases prove that this one once existed. A first start creates all five
 * before it stores a record, so a record in any of them is proof. The exception is the faults'
 * database: a folder that an operator has seeded with denials has records, but never had that one.
 * A seeded folder has no events either, so for faults only events are proof.
 */
static bool has_existed(const struct monitor *monitor, const struct store *store)
{
    if (store == monitor->dispatcher->faults.store)
        return store_found(monitor->journal.store) == STORE_FOUND_USED;
    for (size_t i = 0; i < MONITOR_STORES; i++) {
        if (store_found(monitor->stores[i]) == STORE_FOUND_USED)
            return true;
    }
    return false;
}

/*
 * Refuses a store whose folder is there but whose database has been deleted. A first start that
 * crashed can also leave an empty folder. But it completes events/ before it makes any other, so if
 * events/ is empty too, somebody has emptied both.
 */
static int refuse_if_emptied(const struct monitor *monitor, const struct store *store,
                             bool had_lock, struct error *err)
{
    bool all_emptied = had_lock && store_found(monitor->journal.store) == STORE_FOUND_NO_DATABASE;

    if (store_found(store) == STORE_FOUND_NO_DATABASE &&
        (all_emptied || has_existed(monitor, store)))
        return store_refuse(store, DATABASE_FILE " is missing", err);
    return 0;
}

static void warn_if_removed(const struct monitor *monitor, const struct store *store,
                            const struct store_kind *kind)
{
    if (store_found(store) == STORE_FOUND_NO_FOLDER && has_existed(monitor, store))
        log_event("warning", EVENT_STATE, kind->name,
                  "%s/%s has gone since the last start, so this one begins with no %s",
                  monitor->state_folder, kind->name, kind->name);
}

static bool has_lock_file(const char *state)
{
    char *path = alloc_format("%s/lock", state);
    bool exists = access(path, F_OK) == 0;

    free(path);
    return exists;
}

/* If something that is not a folder has the name tmp, it is the user's, and stays. */
static char *find_scratch_folder(const char *state)
{
    char *folder = alloc_format("%s/tmp", state);
    struct stat info;

    if (lstat(folder, &info) == 0 && (stat(folder, &info) || !S_ISDIR(info.st_mode)))
        folder[strlen(state)] = '\0';
    return folder;
}

int state_open(struct monitor *monitor, struct error *err)
{
    struct dispatcher *dispatcher = monitor->dispatcher;
    bool had_lock = has_lock_file(monitor->state_folder);
    int rc = state_lock_take(monitor->state_folder, err);

    dispatcher->cache_folder = alloc_format("%s/cache", monitor->state_folder);
    dispatcher->archive = (struct archive){
        dispatcher->loop, alloc_format("%s/" ARCHIVE_FOLDER, monitor->state_folder),
        on_store_written, dispatcher};
    if (!rc)
        rc = open_stores(monitor, err);
    if (!rc)
        rc = refuse_if_emptied(monitor, dispatcher->denylist.store, had_lock, err);
    if (!rc)
        rc = refuse_if_emptied(monitor, dispatcher->faults.store, had_lock, err);
    if (!rc) {
        monitor->scratch_folder = find_scratch_folder(monitor->state_folder);
        scratch_sweep(monitor->scratch_folder);
        cache_sweep(dispatcher->cache_folder);
    }
    return rc;
}

void state_watch(struct monitor *monitor)
{
    /* The journal goes first, because repairing any other store is an event. */
    store_watch(monitor->journal.store);
    for (size_t i = 0; i < MONITOR_STORES; i++)
        store_watch(monitor->stores[i]);
    warn_if_removed(monitor, monitor->dispatcher->denylist.store, &store_denials);
    warn_if_removed(monitor, monitor->dispatcher->faults.store, &store_faults);
}

void state_close(struct monitor *monitor)
{
    while (archive_busy_until_ns(&monitor->dispatcher->archive))
        uv_run(monitor->dispatcher->loop, UV_RUN_ONCE);
    for (size_t i = MONITOR_STORES; i-- > 0;)
        store_close(monitor->stores[i]);
}
