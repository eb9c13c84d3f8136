/*
 * A shared fd: a descriptor for memory, code or a client's socket, which the supervisor owns and
 * executors get copies of. It outlives any executor, so a new one can take over with nothing lost.
 */
#pragma once

#include <uv.h>

#include "daemon/children/executor/task.h"
#include "daemon/children/machine.h"

struct shared_fd {
    uint64_t id;
    enum shared_fd_kind kind;
    int fd;
    uint64_t size;
    /*
     * By device, and then by settings.for_trials: the executor's `starts` when it was sent a copy.
     * Once that process is replaced, the number no longer matches.
     */
    uint32_t holder[MACHINE_MAX_DEVICES][2];
};

/* Takes ownership of `fd`, and gives it an id that is never reused. */
struct shared_fd shared_fd_new(enum shared_fd_kind kind, int fd, uint64_t size);

/* How many shared fds of kind SHARED_FD_CODE are open. */
unsigned shared_fd_code_count(void);

/* Call executor_revoke first, on every executor that may hold a copy. Leaves `fd` at -1. */
void shared_fd_close(struct shared_fd *shared, uv_loop_t *loop);
