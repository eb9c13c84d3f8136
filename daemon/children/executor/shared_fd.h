/* A descriptor that the supervisor owns, and lends to executors. */
#pragma once

#include <uv.h>

#include "daemon/children/executor/task.h"
#include "daemon/children/machine.h"

struct loan {
    uint64_t id;
    enum loan_kind kind;
    int fd;
    uint64_t size;
    /* For each device, the life of its executor that has it, and of the one for trials. */
    uint32_t holder[MACHINE_MAX_DEVICES][2];
};

struct loan loan_new(enum loan_kind kind, int fd, uint64_t size);

/* The loans of LOAN_CODE that are open. */
unsigned loan_code_count(void);

/* After executor_recall on every executor that may hold it. Leaves `fd` at -1. */
void loan_close(struct loan *loan, uv_loop_t *loop);
