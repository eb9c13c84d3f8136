/* The disk's part of keeping a fault file. It blocks, and touches nothing but its argument. */
#pragma once

#include "daemon/server/client.h"
#include "proto/fault_file.h"

/* Every task but the first also cuts back a file that has outgrown its layout. */
enum fault_task {
    FAULT_TASK_CREATE = 1,
    FAULT_TASK_CHECK = 2,
    FAULT_TASK_REMOVE = 4,      /* if nobody holds it any more, once it has been read */
    FAULT_TASK_READ = 8,        /* even if somebody does */
    FAULT_TASK_DROP_DEATHS = 16 /* the daemon saw its client die, and has judged that itself */
};

struct fault_io {
    unsigned tasks;
    const char *folder;
    char *path;
    char command[CLIENT_COMMAND_BYTES]; /* to write in a new file, or as it was read */

    int fd;         /* of a new file, which is locked */
    int open_errno; /* why there is none */
    bool is_gone;
    struct fault_entry *entries; /* to report, and erased from the file. The caller frees them. */
    size_t count;
};

void fault_io_perform(struct fault_io *io);
