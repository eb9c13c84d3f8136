#include "daemon/server/listener.h"

#include <errno.h>
#include <grp.h>
#include <libgen.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "base/units.h"
#include "daemon/common/lock.h"
#include "proto/generation.h"
#include "proto/socket_path.h"

#define NO_GROUP ((gid_t)-1)
#define PAUSE_MS 200

static int find_group(const char *name, gid_t *gid, struct error *err)
{
    const struct group *group = getgrnam(name);
    int64_t number;

    if (!group && (units_parse_count(name, &number, err) || number >= NO_GROUP))
        return error_set(err, ERR_NOT_FOUND, "--group: there is no group '%s'", name);
    *gid = group ? group->gr_gid : (gid_t)number;
    return 0;
}

static int share(const struct listener *listener, const char *path, mode_t mode, struct error *err)
{
    if (listener->group != NO_GROUP &&
        (chown(path, (uid_t)-1, listener->group) || chmod(path, mode)))
        return error_set(err, ERR_SYSTEM, "cannot give %s to group %u: %m", path, listener->group);
    return 0;
}

/* Makes the socket's folder. One that an operator chose and made keeps its permissions. */
static int prepare_folder(const struct listener *listener, struct error *err)
{
    char *copy = alloc_string(listener->path), *folder = dirname(copy);
    bool ours = listener->is_default || access(folder, F_OK) != 0;
    int rc = file_make_folders(folder, 0700, err);

    if (!rc && listener->in_tmp)
        rc = socket_path_check_folder(listener->path, err);
    if (!rc && ours)
        rc = share(listener, folder, 0750, err);
    free(copy);
    return rc;
}

static void warn_if_out_of_reach(const struct listener *listener)
{
    char path[sizeof listener->path];
    struct stat info;

    memcpy(path, listener->path, sizeof path);
    for (char *slash; (slash = strrchr(path, '/')) && slash != path;) {
        *slash = '\0';
        if (stat(path, &info) == 0 &&
            !(info.st_mode & (info.st_gid == listener->group ? S_IXGRP : S_IXOTH)))
            log_warn("--group: the group cannot enter %s: choose another --socket", path);
    }
}

static int remove_stale(const struct listener *listener, struct error *err)
{
    struct stat info;

    if (lstat(listener->path, &info))
        return 0;
    if (!S_ISSOCK(info.st_mode))
        return error_set(err, ERR_INVALID, "%s exists and is not a socket", listener->path);

    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    bool stale = probe >= 0 && connect(probe, &listener->address, sizeof listener->address) &&
                 errno == ECONNREFUSED;
    if (probe >= 0)
        close(probe);
    if (!stale)
        return error_set(err, ERR_SYSTEM, "%s is in use by another program", listener->path);
    return unlink(listener->path) ? error_set(err, ERR_SYSTEM, "%s: %m", listener->path) : 0;
}

bool listener_has_socket(const struct listener *listener)
{
    return listener->poll && file_is_at(listener->path, &listener->bound);
}

bool listener_has_lock(const struct listener *listener)
{
    return file_is_open_at(listener->lock_path, listener->lock);
}

static int take_lock(struct listener *listener, struct error *err)
{
    int lock = lock_open(listener->lock_path, listener->path, err);

    if (lock < 0)
        return lock;
    if (listener->lock >= 0)
        close(listener->lock);
    listener->lock = lock;
    return 0;
}

int listener_claim(struct listener *listener, const char *path, const char *group,
                   struct error *err)
{
    listener->socket = listener->lock = -1;
    listener->group = NO_GROUP;
    if (!path)
        path = socket_path_from_environment();
    if (path)
        text_copy(listener->path, sizeof listener->path, path);
    else
        listener->in_tmp = socket_path_of_user(listener->path, sizeof listener->path);
    listener->is_default = !path;
    listener->lock_path = alloc_format("%s.lock", listener->path);

    int rc = socket_path_address(listener->path, &listener->address, err);
    if (!rc && group)
        rc = find_group(group, &listener->group, err);
    if (!rc)
        rc = prepare_folder(listener, err);
    if (!rc)
        rc = socket_folder_record(&listener->folders, &listener->address, err);
    if (!rc && group)
        warn_if_out_of_reach(listener);
    if (!rc)
        rc = take_lock(listener, err);
    return rc ? rc : remove_stale(listener, err);
}

int listener_reclaim(struct listener *listener, struct error *err)
{
    bool had_lock = listener_has_lock(listener);

    if (socket_folder_restore(&listener->folders, &listener->address, err) ||
        (listener->in_tmp && socket_path_check_folder(listener->path, err)) ||
        (!had_lock && take_lock(listener, err)))
        return err->code;
    if (listener_has_socket(listener))
        return 0;
    if (!remove_stale(listener, err))
        return prepare_folder(listener, err);
    /* The socket may belong to a daemon whose lock was removed. Let it take the lock again. */
    if (!had_lock) {
        close(listener->lock);
        listener->lock = -1;
    }
    return err->code;
}

static void on_connection(uv_poll_t *poll, int status, int events);

static void resume(uv_timer_t *pause)
{
    struct listener *listener = pause->data;

    uv_poll_start(listener->poll, UV_READABLE, on_connection);
}

static void on_connection(uv_poll_t *poll, int status, int events)
{
    struct listener *listener = poll->data;
    int socket = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);

    (void)events;
    if (socket >= 0)
        listener->accepted(listener, socket);
    /* Out of descriptors, the connection stays pending, and polling for it would spin. */
    if (status < 0 || (socket < 0 && errno != EAGAIN && errno != EINTR && errno != ECONNABORTED)) {
        log_warn("cannot accept a client: %m");
        uv_poll_stop(poll);
        uv_timer_start(&listener->pause, resume, PAUSE_MS, 0);
    }
}

static void free_poll(uv_handle_t *poll)
{
    free(poll);
}

static void close_socket(struct listener *listener)
{
    uv_close((uv_handle_t *)listener->poll, free_poll);
    close(listener->socket);
    listener->poll = NULL;
    listener->socket = -1;
}

/* bind gives the file the socket's own mode, so with fchmod first it is never open to others. */
static int bind_socket(const struct listener *listener, int fd, struct stat *file,
                       struct error *err)
{
    if (fd < 0 || fchmod(fd, 0600) || bind(fd, &listener->address, sizeof listener->address) ||
        lstat(listener->path, file))
        return error_set(err, ERR_SYSTEM, "cannot listen on %s: %m", listener->path);
    if (share(listener, listener->path, 0660, err))
        return err->code;
    if (listen(fd, SOMAXCONN))
        return error_set(err, ERR_SYSTEM, "cannot listen on %s: %m", listener->path);
    return 0;
}

int listener_start(struct listener *listener, uv_loop_t *loop, struct error *err)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    uv_poll_t *poll = alloc_zeroed(1, sizeof *poll);
    struct stat file = {0};
    int rc = bind_socket(listener, fd, &file, err);

    if (!rc && uv_poll_init(loop, poll, fd))
        rc = error_set(err, ERR_SYSTEM, "cannot poll %s", listener->path);
    if (rc) {
        if (file_is_at(listener->path, &file))
            unlink(listener->path);
        if (fd >= 0)
            close(fd);
        free(poll);
        return rc;
    }
    if (listener->poll)
        close_socket(listener);
    else
        uv_timer_init(loop, &listener->pause);
    listener->socket = fd;
    listener->bound = file;
    listener->poll = poll;
    poll->data = listener->pause.data = listener;
    /*
     * Accept nobody until clients of an earlier daemon have had time to see the new generation
     * file. The 2 ms are for the loop's clock, which is rounded down to a millisecond and may lag
     * by another.
     */
    uv_update_time(loop);
    uv_timer_start(&listener->pause, resume, GENERATION_HANDOVER_MS + 2, 0);
    return 0;
}

void listener_stop(struct listener *listener)
{
    if (!listener->poll)
        return;
    if (listener_has_socket(listener))
        unlink(listener->path);
    uv_close((uv_handle_t *)&listener->pause, NULL);
    close_socket(listener);
}
