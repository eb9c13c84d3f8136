/*
 * The interface between an executor process and its device, which is the CPU or a GPU. A process
 * has one device, so each back end keeps its state in its own static variables.
 */
#pragma once

#include "child.pb-c.h"
#include "daemon/children/executor/executor_shm.h"
#include "kernels/contract/plan.h"

/* One call to run, with its code and memory resolved to addresses in this process. */
struct execution {
    const struct op *op;
    const struct ovd_problem *problem;
    const struct ovd_plan *plan;
    void *code;                      /* from `load`; NULL for the reference */
    enum phase phase;                /* what to tell the supervisor while the plan runs */
    bool gpu_clock;                  /* time the kernel with CUDA events */
    const struct producer *producer; /* runs ahead of launches that start early; may be NULL */
    bool delays_warps; /* run the copy of the code that has delays; see can_delay_warps */
    void *operands[OVD_MAX_OPERANDS];
    bool in_host_memory[OVD_MAX_OPERANDS];
    void *backup;               /* device memory for the outputs that the call updates, or NULL */
    bool restore;               /* copy the backup over the outputs, instead of saving them */
    const void *launch_context; /* for the `launch` function that is passed to `run` */
};

/* Runs the plan on device memory, and waits for it. */
typedef int backend_launch(const struct execution *execution, const struct plan_memory *memory,
                           double *kernel_us, Ovd__ChildVerdict *verdict, struct error *err);

/* Copies a tensor's elements, but not its gaps. Returns once they have arrived. */
typedef int backend_copy(const struct ovd_operand *operand, void *to, const void *from,
                         struct error *err);

/* A function that takes `verdict` sets it on failure, to say whether the code is to blame. */
struct executor_backend {
    int (*load)(int fd, void **code, Ovd__ChildVerdict *verdict, struct error *err);
    void (*unload)(int fd, void *code); /* closes `fd` */
    /* Puts a call's operands on the device, backs up, calls `launch`, and delivers the outputs. */
    int (*run)(const struct execution *execution, backend_launch *launch, double *kernel_us,
               Ovd__ChildVerdict *verdict, struct error *err);
    backend_launch *launch;
    backend_copy *copy;
    const struct primitives *primitives;
    /* Allocates zeroed memory that other processes can map. It may round *size up. */
    int (*allocate)(uint64_t *size, int *fd, struct error *err);

    /* These are NULL on the host. */
    int (*open)(const Ovd__StartExecutor *request, bool *is_exclusive, struct error *err);
    int (*map)(int fd, uint64_t size, void **address, struct error *err);
    void (*unmap)(void *address, uint64_t size);
    /* Whether the override's code has a copy whose warps are delayed, which can run the plan. */
    bool (*can_delay_warps)(const struct execution *execution);
};
