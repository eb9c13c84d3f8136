/* What the supervisor sends to an executor process: tasks, and the descriptors that they use. */
#pragma once

#include "daemon/children/executor/check_report.h"
#include "kernels/contract/call.h"

enum shared_fd_kind {
    SHARED_FD_HOST_MEMORY = 1,
    SHARED_FD_DEVICE_MEMORY,
    SHARED_FD_CODE,
    /*
     * The executor only holds this open, so that the client sees no end of file while the executor
     * can still write its buffers.
     */
    SHARED_FD_CLIENT_SOCKET,
};

/* The kinds up to TASK_TRIAL have a call. */
enum task_kind {
    TASK_RUN = 1,
    TASK_AUDIT,    /* run on a guarded copy of the call, and check the result */
    TASK_RESTORE,  /* only copy the backup over the outputs */
    TASK_TRIAL,    /* check one case of a trial, on generated data, so with no places */
    TASK_ALLOCATE, /* allocate device memory, and reply with its descriptor */
    TASK_MAP,      /* check that a client's memory can be mapped */
};

struct task {
    enum task_kind kind;
    uint64_t deadline_ns;
    uint64_t size; /* the bytes for TASK_ALLOCATE */
    /* The id of the memory for TASK_MAP. Otherwise that of the code, or 0 for the reference. */
    uint64_t shared_fd;
    /* The rest is for tasks that have a call. Each place's buffer is a shared fd's id. */
    char op[32];
    bool gpu_clock;
    bool restore;    /* an earlier try filled the backup: copy it over the outputs first */
    uint64_t backup; /* the id of the backup memory, or 0 */
    struct check_options check_options;
    struct ovd_problem problem;
    struct place places[OVD_MAX_OPERANDS];
    struct ovd_plan plan; /* an override's; the executor plans the reference itself */
};

/*
 * The bytes of a task that are sent. Unused launches are left off, so that the usual task fits in a
 * socket's smallest buffer.
 */
static inline size_t task_bytes(const struct task *task)
{
    return offsetof(struct task, plan.launches) +
           task->plan.launch_count * sizeof(struct ovd_launch);
}
