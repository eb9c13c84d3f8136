/* The folders on the way to the socket: how they were at the start, and making them so again. */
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

int socket_folders_record(struct socket_folders *folders, const struct sockaddr_un *socket,
                          struct error *err);

/* Makes those that are missing. Refuses one that another user has put there since. */
int socket_folders_restore(const struct socket_folders *folders, const struct sockaddr_un *socket,
                           struct error *err);
