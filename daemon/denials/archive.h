/* The files of each override that has been denied, as they were, in a folder named by its hash. */
#pragma once

#include <uv.h>

#include "daemon/registry/registry.h"

/* Within the state folder. */
#define ARCHIVE_FOLDER "sources"

struct archive {
    uv_loop_t *loop;
    char *folder;
    void (*written)(void *context);
    void *context;
    unsigned writing;
    uint64_t deadline_ns;
    struct archive_job *last; /* of those that are `writing` */
};

/* Writes from another thread, unless they are there already. The override must last. */
void archive_keep(struct archive *archive, const struct override *override);

/* As store_busy_until_ns. */
uint64_t archive_busy_until_ns(const struct archive *archive);
