/* What the supervisor gives an executor: loans and tasks. */
#pragma once

#include "daemon/children/executor/check_report.h"
#include "kernels/contract/call.h"

/* A loan is a descriptor that the supervisor owns and an executor holds a copy of. */
enum shared_fd_kind {
    SHARED_FD_HOST_MEMORY = 1,
    SHARED_FD_DEVICE_MEMORY,
    SHARED_FD_CODE,
    /* Only held, so that the client sees no end of file while this process still runs. */
    SHARED_FD_CLIENT_SOCKET,
};

/*
 * An audit is a run that is checked. An exam is one on generated data, so it has no places. A
 * restore is a run that only puts the backup back.
 */
enum task_kind { TASK_RUN = 1, TASK_AUDIT, TASK_RESTORE, TASK_EXAM, TASK_ALLOCATE, TASK_MAP };

struct task {
    enum task_kind kind;
    uint64_t deadline_ns;
    uint64_t size;      /* TASK_ALLOCATE */
    uint64_t shared_fd; /* TASK_MAP: the memory. A run: the code, or 0 for the reference. */
    /* The rest is for runs. Each place's buffer is a loan's id. */
    char op[32];
    bool gpu_clock;
    bool restore;    /* an earlier try has filled the backup, and may have spoilt the outputs */
    uint64_t backup; /* the loan for the outputs that the call updates, or 0 */
    struct check_terms terms;
    struct ovd_problem problem;
    struct place places[OVD_MAX_OPERANDS];
    struct ovd_plan plan; /* an override's; the executor plans the reference itself */
};

/* Only this much of a task is sent, which keeps the usual one within a socket's smallest buffer. */
static inline size_t task_bytes(const struct task *task)
{
    return offsetof(struct task, plan.launches) +
           task->plan.launch_count * sizeof(struct ovd_launch);
}
