/* What an executor needs of a back end. There is one device, so the state is the back end's own. */
#pragma once

#include "child.pb-c.h"
#include "daemon/children/executor/executor_shm.h"
#include "kernels/contract/plan.h"

struct execution {
    const struct op *op;
    const struct ovd_problem *problem;
    const struct ovd_plan *plan;
    void *code;       /* from `load`; NULL for the reference */
    enum phase phase; /* to show while the plan runs */
    bool gpu_clock;
    void *operands[OVD_MAX_OPERANDS];
    bool in_host_memory[OVD_MAX_OPERANDS];
    void *backup; /* in the back end's own memory; may be NULL */
    bool restore;
    const struct check_order *exam; /* for an exam or an audit */
};

/* Runs the plan on memory of the back end's own, and waits for it. */
typedef int executor_launch(const struct execution *execution, const struct plan_memory *memory,
                            double *kernel_us, Ovd__ChildVerdict *verdict, struct error *err);

/* Copies a tensor's elements, and not its gaps. Returns once they have arrived. */
typedef int executor_copy(const struct ovd_operand *operand, void *to, const void *from,
                          struct error *err);

/* A failed load or run says, in *verdict, who is to blame. The last three may be NULL. */
struct executor_backend {
    int (*load)(int fd, void **code, Ovd__ChildVerdict *verdict, struct error *err);
    void (*unload)(int fd, void *code); /* closes `fd` */
    /* Gets a call's memory ready, hands it to `launch`, and delivers the outputs. */
    int (*run)(const struct execution *execution, executor_launch *launch, double *kernel_us,
               Ovd__ChildVerdict *verdict, struct error *err);
    executor_launch *launch;
    executor_copy *copy;
    const struct instruments *instruments;
    int (*allocate)(uint64_t *size, int *fd, struct error *err);
    int (*open)(const Ovd__StartExecutor *request, bool *is_exclusive, struct error *err);
    int (*map)(int fd, uint64_t size, void **address, struct error *err);
    void (*unmap)(void *address, uint64_t size);
};

extern const struct executor_backend executor_host, executor_cuda;

/* Tells the supervisor what runs from now on. Returns the time. */
uint64_t executor_mark(enum phase phase);

/* Tells the supervisor that the outputs may change from now on. */
void executor_touch_outputs(void);
