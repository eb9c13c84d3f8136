#include "daemon/supervisor/listener.h"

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
#include "daemon/supervisor/lock.h"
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

/* The permissions of a folder that an operator chose and made are the operator's business. */
static int prepare_folder(const struct listener *listener, bool is_default, bool in_tmp,
                          struct error *err)
{
    char *copy = alloc_string(listener->path), *folder = dirname(copy);
    bool ours = is_default || access(folder, F_OK) != 0;
    int rc = file_make_folders(folder, 0700, err);

    if (!rc && in_tmp)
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

int listener_claim(struct listener *listener, const char *path, const char *group,
                   struct error *err)
{
    bool in_tmp = false;

    listener->socket = -1;
    listener->group = NO_GROUP;
    if (!path)
        path = socket_path_from_environment();
    if (path)
        text_copy(listener->path, sizeof listener->path, path);
    else
        in_tmp = socket_path_of_user(listener->path, sizeof listener->path);

    char *lock = alloc_format("%s.lock", listener->path);
    int rc = socket_path_address(listener->path, &listener->address, err);
    if (!rc && group)
        rc = find_group(group, &listener->group, err);
    if (!rc)
        rc = prepare_folder(listener, !path, in_tmp, err);
    if (!rc && group)
        warn_if_out_of_reach(listener);
    if (!rc)
        rc = lock_take(lock, listener->path, err);
    free(lock);
    return rc ? rc : remove_stale(listener, err);
}

static void on_connection(uv_poll_t *poll, int status, int events);

static void resume(uv_timer_t *pause)
{
    struct listener *listener = pause->data;

    uv_poll_start(&listener->poll, UV_READABLE, on_connection);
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

int listener_start(struct listener *listener, uv_loop_t *loop, struct error *err)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

    /* bind gives the file the socket's own mode, so it is never open to anyone else. */
    if (fd < 0 || fchmod(fd, 0600) || bind(fd, &listener->address, sizeof listener->address) ||
        listen(fd, SOMAXCONN) || uv_poll_init(loop, &listener->poll, fd))
        return error_set(err, ERR_SYSTEM, "cannot listen on %s: %m", listener->path);
    listener->socket = fd;
    uv_timer_init(loop, &listener->pause);
    listener->poll.data = listener->pause.data = listener;
    resume(&listener->pause);
    return share(listener, listener->path, 0660, err);
}

void listener_stop(struct listener *listener)
{
    if (listener->socket < 0)
        return;
    unlink(listener->path);
    uv_close((uv_handle_t *)&listener->poll, NULL);
    uv_close((uv_handle_t *)&listener->pause, NULL);
    close(listener->socket);
    listener->socket = -1;
}
