#include "daemon/supervisor/state.h"

#include <string.h>
#include <sys/stat.h>

#include "base/alloc.h"
#include "daemon/store/cache.h"
#include "daemon/store/scratch.h"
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
    int rc = state_lock_take(daemon->state_folder, err);

    daemon->scratch_folder = choose_scratch_folder(daemon->state_folder);
    dispatcher->cache_folder = alloc_format("%s/cache", daemon->state_folder);
    dispatcher->archive =
        (struct archive){dispatcher->loop, alloc_format("%s/" ARCHIVE_FOLDER, daemon->state_folder),
                         on_store_written, dispatcher};
    if (!rc)
        rc = open_stores(daemon, err);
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
}

void state_close(struct daemon *daemon)
{
    while (archive_busy_until_ns(&daemon->dispatcher.archive))
        uv_run(daemon->dispatcher.loop, UV_RUN_ONCE);
    for (size_t i = DAEMON_STORES; i-- > 0;)
        store_close(daemon->stores[i]);
}
