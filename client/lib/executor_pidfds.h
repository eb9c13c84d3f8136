/*
 * A pidfd for each executor that has run a connection's ops. If the daemon is killed, the socket
 * closes while a GPU kernel may still be writing. Only the exit of its executor proves that it has
 * stopped.
 */
#pragma once

#include "ovd.pb-c.h"
#include "proto/frame.h"

_Static_assert(WIRE_MAX_DEVICES <= 64, "a set of devices is the bits of a uint64_t");

/* Starts as zeros. */
struct executor_pidfds {
    uint64_t held; /* a bit for each entry of `pidfds` in use */
    int pidfds[WIRE_MAX_DEVICES];
};

/*
 * Stores the pidfd of a `watch` reply, and sets *fd to -1. Forgets them all at a `goodbye`, which
 * says that nothing is running. Ignores any other reply.
 */
void executor_pidfds_update(struct executor_pidfds *executors, const Ovd__Reply *reply, int *fd);

/* Waits for every executor to exit. ERR_TIMEOUT if the deadline comes first. */
int executor_pidfds_await_exit(struct executor_pidfds *executors, uint64_t deadline_ns,
                               struct error *err);

void executor_pidfds_clear(struct executor_pidfds *executors);
