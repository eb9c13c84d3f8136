/*
 * The executors that have had a connection's runs. If the daemon is killed, the socket ends while a
 * GPU kernel may still be writing, and only the end of its process proves that it has stopped.
 */
#pragma once

#include "ovd.pb-c.h"
#include "proto/frame.h"

_Static_assert(WIRE_MAX_DEVICES <= 64, "a set of devices is the bits of a uint64_t");

/* Starts as zeros. */
struct watch {
    uint64_t held; /* a bit for each entry of `pidfds` in use */
    int pidfds[WIRE_MAX_DEVICES];
};

/* Acts on a `watch` or a `goodbye`, and ignores any other reply. Sets *fd to -1 if it keeps it. */
void watch_update(struct watch *watch, const Ovd__Reply *reply, int *fd);

/* ERR_TIMEOUT unless every executor has exited by the deadline. */
int watch_await(struct watch *watch, uint64_t deadline_ns, struct error *err);

void watch_clear(struct watch *watch);
