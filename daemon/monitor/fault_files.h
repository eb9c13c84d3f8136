/*
 * The files in which clients' faults outlast a daemon: see proto/fault_file.h. Only the daemon can
 * name one, and the name gives the user, so a client can report for nobody else. The client's
 * descriptor holds a lock on it, which shows when the client has gone. After the start, the
 * disk is used only from the thread pool.
 */
#pragma once

#include <stdbool.h>
#include <sys/queue.h>
#include <uv.h>

#include "base/error.h"

struct client;
struct daemon;

/* It starts as zeros. */
struct fault_files {
    char *folder;
    TAILQ_HEAD(, client_file) all, queue;
    bool busy, stopped;
    uv_timer_t sweep;
};

/* Reports what an earlier daemon's clients have left. Needs the stores. */
void fault_files_start(struct daemon *daemon);

/* Runs the loop until the work that is queued has been done, or the disk has taken too long. */
void fault_files_stop(struct daemon *daemon);

int fault_files_check_room(const struct client *client, struct error *err);

/* `created` runs later, unless that is cancelled. It borrows `fd`, or gets -1 and `why`. */
typedef void fault_file_created(void *context, int fd, const struct error *why);
void fault_files_create(const struct client *client, fault_file_created *created, void *context);
void fault_files_cancel(struct daemon *daemon, const void *context);

/* These take the serial of a client, which need not have a file. */
bool fault_files_has(struct daemon *daemon, uint64_t serial);

/* Its connection has ended but it may live on, so its file is read again once it has gone. */
void fault_files_release(struct daemon *daemon, uint64_t serial);

/* It has died, and that has been dealt with. Only the CUDA faults in its file are reported. */
void fault_files_remove(struct daemon *daemon, uint64_t serial);
