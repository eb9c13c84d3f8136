#include "proto/socket_path.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

const char *socket_path_from_environment(void)
{
    const char *path = secure_getenv("OVD_SOCKET");

    return path && *path ? path : NULL;
}

bool socket_path_of_user(char *out, size_t size)
{
    const char *runtime = secure_getenv("XDG_RUNTIME_DIR");

    if (runtime && *runtime) {
        snprintf(out, size, "%s/ovd/ovd.sock", runtime);
        return false;
    }
    snprintf(out, size, "/tmp/ovd-%u/ovd.sock", geteuid());
    return true;
}

int socket_path_check_folder(const char *path, struct error *err)
{
    char copy[PATH_MAX];
    struct stat info;

    snprintf(copy, sizeof copy, "%s", path);
    const char *folder = dirname(copy);
    if (lstat(folder, &info)) {
        int code = errno == ENOENT ? ERR_NOT_FOUND : ERR_SYSTEM;
        return error_set(err, code, "%s: %m", folder);
    }
    if (!S_ISDIR(info.st_mode) || info.st_uid != geteuid() || info.st_mode & (S_IWGRP | S_IWOTH))
        return error_set(err, ERR_PERMISSION,
                         "%s must be a folder that user %u owns and nobody else can write to",
                         folder, geteuid());
    return 0;
}

int socket_path_address(const char *path, struct sockaddr_un *address, struct error *err)
{
    size_t length = strlen(path);

    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    if (length == 0 || length >= sizeof address->sun_path)
        return error_set(err, ERR_INVALID, "socket path '%s' has %zu bytes: expected 1 to %zu",
                         path, length, sizeof address->sun_path - 1);
    memcpy(address->sun_path, path, length + 1);
    return 0;
}
