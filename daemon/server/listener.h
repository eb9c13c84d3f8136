/* The daemon's socket: claiming its path, who may connect, and accepting. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/un.h>
#include <uv.h>

#include "base/error.h"
#include "daemon/server/socket_folder.h"

struct listener {
    char path[PATH_MAX], *lock_path;
    struct sockaddr_un address;
    gid_t group;             /* that may connect; -1 for the owner alone */
    bool is_default, in_tmp; /* no path was given; the default fell back to /tmp */
    struct socket_folders folders;
    int lock, socket;
    struct stat bound; /* the socket's file, whose inode is not reused while the socket is open */
    uv_poll_t *poll;   /* NULL until it first listens */
    uv_timer_t pause;
    void (*accepted)(struct listener *listener, int socket); /* takes the socket */
};

/* Takes the path's lock and removes a stale socket, but does not listen. Strings may be NULL. */
int listener_claim(struct listener *listener, const char *path, const char *group,
                   struct error *err);

/* Claims the path again, after the socket, its lock or a folder has been removed or replaced. */
int listener_reclaim(struct listener *listener, struct error *err);

/* Whether the file at each path is still the one that this daemon holds. */
bool listener_has_socket(const struct listener *listener);
bool listener_has_lock(const struct listener *listener);

/* Listens on a path that has been claimed, in place of any earlier socket. */
int listener_start(struct listener *listener, uv_loop_t *loop, struct error *err);

/* Stops listening, and removes the socket's file unless something else has replaced it. */
void listener_stop(struct listener *listener);
