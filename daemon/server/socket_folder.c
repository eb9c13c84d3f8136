#include "daemon/server/socket_folder.h"

#include <errno.h>
#include <stdbool.h>
#include <unistd.h>

int socket_folder_record(struct socket_folders *folders, const struct sockaddr_un *socket,
                         struct error *err)
{
    folders->count = 0;
    for (size_t length = 1; socket->sun_path[length]; length++) {
        struct sockaddr_un folder = *socket;
        struct stat info, link;

        if (folder.sun_path[length] != '/')
            continue;
        folder.sun_path[length] = '\0';
        if (stat(folder.sun_path, &info) || lstat(folder.sun_path, &link))
            return error_set(err, ERR_SYSTEM, "%s: %m", folder.sun_path);
        folders->each[folders->count++] = (struct socket_folder){
            length, info.st_mode & ALLPERMS, info.st_uid, link.st_uid, info.st_gid};
    }
    return 0;
}

/*
 * If the folder cannot be given its old group, it has the daemon's. That group must not inherit the
 * old one's rights, so it gets only those of others.
 */
static int make(const struct socket_folder *folder, const char *path, struct error *err)
{
    mode_t mode = folder->mode;

    if (mkdir(path, 0700))
        return error_set(err, ERR_SYSTEM, "cannot make %s: %m", path);
    if (chown(path, folder->user, folder->group) && chown(path, (uid_t)-1, folder->group))
        mode = (mode & ~(mode_t)S_IRWXG) | (mode & S_IRWXO) << 3;
    return chmod(path, mode) ? error_set(err, ERR_SYSTEM, "%s: %m", path) : 0;
}

static int check_owner(const char *path, uid_t owner, uid_t at_start, struct error *err)
{
    if (owner == at_start || owner == 0 || owner == geteuid())
        return 0;
    return error_set(err, ERR_PERMISSION, "%s now belongs to user %u: expected user %u", path,
                     owner, at_start);
}

static int restore(const struct socket_folder *folder, const char *path, struct error *err)
{
    struct stat info, link;

    if (lstat(path, &link) && errno == ENOENT)
        return make(folder, path, err);
    if (lstat(path, &link) || stat(path, &info))
        return error_set(err, ERR_SYSTEM, "%s: %m", path);
    if (check_owner(path, info.st_uid, folder->user, err))
        return err->code;
    return check_owner(path, link.st_uid, folder->link_user, err);
}

int socket_folder_restore(const struct socket_folders *folders, const struct sockaddr_un *socket,
                          struct error *err)
{
    for (size_t i = 0; i < folders->count; i++) {
        struct sockaddr_un folder = *socket;

        folder.sun_path[folders->each[i].length] = '\0';
        if (restore(&folders->each[i], folder.sun_path, err))
            return err->code;
    }
    return 0;
}
