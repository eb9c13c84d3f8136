/* Records the owners and modes of the folders in the socket's path, to remake them if removed. */
#pragma once

#include <sys/stat.h>
#include <sys/un.h>

#include "base/error.h"

struct socket_folders {
    size_t count;
    /* Outermost first. */
    struct socket_folder {
        size_t length; /* of the part of the socket's path that names it */
        mode_t mode;
        uid_t user, link_user; /* the second differs only if the name is a symbolic link */
        gid_t group;
    } each[sizeof((struct sockaddr_un *)0)->sun_path];
};

int socket_folder_record(struct socket_folders *folders, const struct sockaddr_un *socket,
                         struct error *err);

/* Remakes each missing folder. Refuses one that another user has put there since. */
int socket_folder_restore(const struct socket_folders *folders, const struct sockaddr_un *socket,
                          struct error *err);
