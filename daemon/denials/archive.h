/*
 * Saves a copy of each denied override's files, so that its failure can be reproduced after the
 * override is edited. Each copy is in a folder named by the override's hash.
 */
#pragma once

#include <uv.h>

#include "daemon/registry/registry.h"

/* Relative to the state folder. */
#define ARCHIVE_FOLDER "sources"

struct archive {
    uv_loop_t *loop;
    char *folder;
    /* Runs on the loop after each copy has been written, or has failed. */
    void (*written)(void *context);
    void *context;
    unsigned writing; /* copies that are queued or being written */
    uint64_t deadline_ns;
    struct archive_job *last; /* the end of the queue, while `writing` is not 0 */
};

/* Queues a copy, which skips files that exist. `override` must last until that is written. */
void archive_save(struct archive *archive, const struct override *override);

/*
 * While copies are being written, returns the time until which a reply should wait for them.
 * Returns 0 if there are none, or if that time has passed.
 */
uint64_t archive_busy_until_ns(const struct archive *archive);
