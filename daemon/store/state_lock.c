#include "daemon/store/state_lock.h"

#include <pthread.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "daemon/common/lock.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static const char *folder;
static char *lock_path;
static int lock_fd = -1;

static bool is_held(void)
{
    return lock_fd >= 0 && file_is_open_at(lock_path, lock_fd);
}

static int take_again(struct error *err)
{
    /* Close first, since closing any descriptor of a file drops the process's lock on that file. */
    if (lock_fd >= 0)
        close(lock_fd);
    lock_fd = file_make_folders(folder, 0700, err) ? -1 : lock_open(lock_path, folder, err);
    return lock_fd < 0 ? ERR_SYSTEM : 0;
}

/* Checks the lock again after the stat, so that the identity is that of the locked folder. */
static int confirm(struct folder_identity *locked, struct error *err)
{
    struct stat info;

    if (!is_held() && take_again(err))
        return error_set(err, ERR_SYSTEM, "%s", err->message);
    if (stat(folder, &info) || !is_held())
        return error_set(err, ERR_SYSTEM, "%s is being removed or replaced", folder);
    *locked = (struct folder_identity){info.st_dev, info.st_ino};
    return 0;
}

int state_lock_confirm(struct folder_identity *locked, struct error *err)
{
    struct folder_identity identity = {0};

    pthread_mutex_lock(&mutex);
    int rc = folder ? confirm(&identity, err) : 0;
    pthread_mutex_unlock(&mutex);
    if (locked)
        *locked = identity;
    return rc;
}

int state_lock_take(const char *state, struct error *err)
{
    folder = state;
    lock_path = alloc_format("%s/lock", state);
    return state_lock_confirm(NULL, err);
}
