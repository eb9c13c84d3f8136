/*
 * The daemon's side of the generation: a number that clients watch, and whose change revokes all
 * their leases. It is published in a shared page and in a file; proto/generation.h has the layouts.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/error.h"

#define GENERATION_OLD_FILES 8

/* Zero-initialise it. */
struct generation {
    _Atomic uint64_t *number; /* points into the shared page; NULL until that is made */
    int page;
    void *file;         /* the mapping of the file beside the socket, or NULL */
    int writer, reader; /* descriptors of that file */
    /*
     * Mappings of earlier files that were removed or replaced, newest first. They are still
     * updated, since clients may still be reading them.
     */
    void *old_files[GENERATION_OLD_FILES];
    struct error problem; /* why the last generation_ensure_file failed */
};

/*
 * Creates or repairs the file beside the socket, so that it holds the current number. Sets *changed
 * if that was needed. `group` may read the file, unless it is -1. Call this only while this daemon
 * owns the socket's path.
 */
int generation_ensure_file(struct generation *generation, const char *socket, gid_t group,
                           bool *changed);

/* After losing the socket's path: stops writing the file if another daemon has taken it over. */
void generation_release_file(struct generation *generation);

/* At shutdown: revokes the leases that watch old files, which the next daemon cannot reach. */
void generation_close(struct generation *generation);

/* Changes the number, which revokes every lease. Does nothing for NULL, or with no page yet. */
void generation_bump(struct generation *generation);
