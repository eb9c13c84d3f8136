/* The blocking work on one fault file. It touches only its argument, so it can run on a thread. */
#pragma once

#include "daemon/server/client.h"
#include "proto/fault_file.h"

/*
 * Flags. Every task but the first also reads the hangs in a file that has changed, and truncates
 * one that has outgrown its layout.
 */
enum fault_task {
    FAULT_TASK_CREATE = 1,
    FAULT_TASK_CHECK = 2,
    FAULT_TASK_REMOVE = 4, /* read and remove it, if its client has let go of the lock */
    FAULT_TASK_READ = 8,   /* read it even if the client still has the lock */
    /* Skip its deaths: the daemon saw the client die, and judged that. */
    FAULT_TASK_DROP_DEATHS = 16
};

/* How a file's last change has been followed. */
struct fault_reading {
    struct timespec modified;
    int reads;
};

struct fault_io {
    unsigned tasks;
    const char *folder;
    char *path;
    char command[CLIENT_COMMAND_BYTES]; /* to write in a new file, or as it was read */
    struct fault_reading reading;       /* as the file's last task left it */

    int fd;         /* of a new file, which is locked */
    int open_errno; /* why `fd` is -1 */
    bool is_gone;
    struct fault_entry *entries; /* to report; the caller frees them */
    size_t count;
};

/* Whether the file's client is known to have ended, once the tasks have been performed. */
static inline bool fault_io_has_client_ended(const struct fault_io *io)
{
    return io->is_gone || io->tasks & FAULT_TASK_DROP_DEATHS;
}

void fault_io_perform(struct fault_io *io);
