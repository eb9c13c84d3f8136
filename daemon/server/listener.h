/* The daemon's socket: claiming its path, who may connect, and accepting. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/un.h>
#include <uv.h>

#include "base/error.h"
#include "daemon/server/socket_folder.h"

struct listener {
    char path[PATH_MAX];
    struct sockaddr_un address;
    gid_t group;             /* -1: the owner alone */
    bool is_default, in_tmp; /* as socket_path_of_user has it */
    struct socket_folders folders;
    int lock, socket;
    struct stat bound; /* the socket's file, whose inode is not reused while the socket is open */
    uv_poll_t *poll;   /* NULL until it first listens */
    uv_timer_t pause;
    void (*accepted)(struct listener *listener, int socket); /* takes the socket */
};

/* Makes sure that the path is ours to use, without listening yet. Both strings may be NULL. */
int listener_claim(struct listener *listener, const char *path, const char *group,
                   struct error *err);

/* The same again, after the socket, its lock or a folder has been removed or replaced. */
int listener_reclaim(struct listener *listener, struct error *err);

/* Whether the file at each path is still the one that this daemon holds. */
bool listener_has_socket(const struct listener *listener);
bool listener_has_lock(const struct listener *listener);

/* Listens on a path that has been claimed, in place of any earlier socket. */
int listener_start(struct listener *listener, uv_loop_t *loop, struct error *err);

/* Removes the socket's file, unless that is another's by now. */
void listener_stop(struct listener *listener);
