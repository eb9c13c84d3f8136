/*
 * Keeps the files in which clients record faults, so that a fault outlasts the daemon. The layout
 * is in proto/fault_file.h. The daemon names each file after its user, so a client cannot report
 * for another. The client's descriptor holds a lock on the file, which shows when the client has
 * gone. After the start, only the thread pool uses the disk.
 */
#pragma once

#include "daemon/server/client.h"

/* It starts as zeros. */
struct fault_files {
    struct dispatcher *dispatcher;
    char *folder;
    TAILQ_HEAD(, client_file) all, queue;
    bool busy, stopped;
    uv_timer_t sweep;
};

/* Reports the faults that an earlier daemon's clients left behind. The stores must be open. */
void fault_files_start(struct fault_files *files, struct dispatcher *dispatcher,
                       const char *state_folder);

/* Runs the loop until the work that is queued has been done, or the disk has taken too long. */
void fault_files_stop(struct fault_files *files);

/* Fails if the client has a file already, or a limit has been reached. */
int fault_files_check_room(struct fault_files *files, const struct client *client,
                           struct error *err);

/* `created` runs later, unless that is cancelled. It borrows `fd`, or gets -1 and `why`. */
typedef void fault_file_created(void *context, int fd, const struct error *why);
void fault_files_create(struct fault_files *files, const struct client *client,
                        fault_file_created *created, void *context);
void fault_files_cancel(struct fault_files *files, const void *context);

/* These take the serial of a client, which need not have a file. */
bool fault_files_has(struct fault_files *files, uint64_t serial);

/* For a client that disconnected but may live on. Its file is read now, and again when it exits. */
void fault_files_release(struct fault_files *files, uint64_t serial);

/* For a client whose death the caller has judged. The deaths in its file are not reported. */
void fault_files_remove(struct fault_files *files, uint64_t serial);
