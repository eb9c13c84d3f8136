/* The number in a file that clients map. When it changes, their leases are void. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/error.h"

/* It starts as zeros, and once open it lasts as long as the process. */
struct generation {
    _Atomic uint64_t *number; /* NULL until it is open */
    int reader;               /* a read-only descriptor of the file, once it is open */
    struct error problem;     /* why the last attempt to open it failed */
};

/*
 * Opens or makes the file beside the socket, and bumps it. `group` may read it, unless that is -1.
 * The caller must hold the socket's lock. Does nothing if it is open already.
 */
int generation_open(struct generation *generation, const char *socket, gid_t group);

/* Does nothing for NULL, or for one that is not open. */
void generation_bump(struct generation *generation);
