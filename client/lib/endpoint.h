/* The daemon's socket address: finding it, connecting to it, and the handshake. Needs no lock. */
#pragma once

#include <stdbool.h>
#include <sys/un.h>

#include "base/error.h"
#include "ovd.pb-c.h"

struct endpoint {
    struct sockaddr_un address; /* its path is empty until the default places have been searched */
    bool check_folder;          /* the folder is in /tmp, so check who owns it */
};

/* Uses `path`, or else $OVD_SOCKET. With neither, endpoint_connect searches the default places. */
int endpoint_init(struct endpoint *endpoint, const char *path, struct error *err);

/*
 * Connects `socket` and does the handshake. A search stores the address that it found in *endpoint,
 * so that the client always reconnects to the same one. The caller frees *welcome with frame_free.
 */
int endpoint_connect(struct endpoint *endpoint, int socket, uint64_t deadline_ns,
                     Ovd__Reply **welcome, struct error *err);

/*
 * Tests for a frozen daemon without waiting. Sends a hello on a new socket and returns that socket,
 * which becomes readable when the daemon answers or exits. ERR_TIMEOUT if its backlog is full.
 */
int endpoint_probe(const struct endpoint *endpoint);
