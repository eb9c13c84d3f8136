/* The number that voids clients' leases when it changes. See proto/generation.h. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/error.h"

#define GENERATION_OLD_FILES 8

/* It starts as zeros. */
struct generation {
    _Atomic uint64_t *number; /* in the page; NULL until that is made, and then never again */
    int page;
    void *file;         /* the mapping of the file beside the socket, or NULL */
    int writer, reader; /* its descriptors */
    /* Files that have lost that name, newest first. Clients may still have them mapped. */
    void *old_files[GENERATION_OLD_FILES];
    struct error problem; /* why the last generation_keep failed */
};

/*
 * Makes sure that the file beside the socket is there and has the number. `group` may read it,
 * unless that is -1. The socket's path must be the caller's. *changed is whether it was not so.
 */
int generation_keep(struct generation *generation, const char *socket, gid_t group, bool *changed);

/* For a daemon that has lost the socket's path: lets go of the file if another is writing it. */
void generation_yield(struct generation *generation);

/* For a daemon that stops. The next one cannot find the old files, so it voids their leases. */
void generation_close(struct generation *generation);

/* Does nothing for NULL, or for one that is not open. */
void generation_bump(struct generation *generation);
