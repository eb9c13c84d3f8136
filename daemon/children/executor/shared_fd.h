/* A descriptor that the supervisor owns, and lends to executors. */
#pragma once

#include <uv.h>

#include "daemon/children/executor/task.h"
#include "daemon/children/machine.h"

struct shared_fd {
    uint64_t id;
    enum shared_fd_kind kind;
    int fd;
    uint64_t size;
    /* For each device, the life of its executor that has it, and of the one for trials. */
    uint32_t holder[MACHINE_MAX_DEVICES][2];
};

struct shared_fd shared_fd_new(enum shared_fd_kind kind, int fd, uint64_t size);

/* The loans of SHARED_FD_CODE that are open. */
unsigned shared_fd_code_count(void);

/* After executor_recall on every executor that may hold it. Leaves `fd` at -1. */
void shared_fd_close(struct shared_fd *loan, uv_loop_t *loop);
