/* The daemon's socket: claiming its path, who may connect, and accepting. */
#pragma once

#include <limits.h>
#include <sys/un.h>
#include <uv.h>

#include "base/error.h"

struct listener {
    char path[PATH_MAX];
    struct sockaddr_un address;
    gid_t group; /* -1: the owner alone */
    int socket;
    uv_poll_t poll;
    uv_timer_t pause;
    void (*accepted)(struct listener *listener, int socket); /* takes the socket */
};

/* Makes sure that the path is ours to use, without listening yet. Both strings may be NULL. */
int listener_claim(struct listener *listener, const char *path, const char *group,
                   struct error *err);

int listener_start(struct listener *listener, uv_loop_t *loop, struct error *err);
void listener_stop(struct listener *listener);
