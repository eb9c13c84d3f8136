/* Finding the daemon's socket, connecting to it, and the handshake. Nothing here needs the lock. */
#pragma once

#include <stdbool.h>
#include <sys/un.h>

#include "base/error.h"
#include "ovd.pb-c.h"

struct dial_target {
    struct sockaddr_un address; /* its path is empty until the default places have been searched */
    bool check_folder;          /* anyone could have made the socket's folder */
};

/* Takes `path`, else $OVD_SOCKET, else leaves the search to dial_daemon. */
int dial_aim(struct dial_target *target, const char *path, struct error *err);

/*
 * Connects `socket` and says hello. A search leaves what it found in *target, so that a client
 * always goes back to the same daemon. The caller frees *welcome with frame_free.
 */
int dial_daemon(struct dial_target *target, int socket, uint64_t deadline_ns, Ovd__Reply **welcome,
                struct error *err);

/*
 * Says hello without waiting, and gives a socket that turns readable when the daemon answers or
 * goes. ERR_TIMEOUT if its backlog is full.
 */
int dial_knock(const struct dial_target *target);
