#include "daemon/roles/backend/host_backend.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"
#include "daemon/roles/backend/backup.h"
#include "daemon/roles/backend/host_primitives.h"
#include "daemon/roles/backend/progress.h"
#include "daemon/roles/role.h"
#include "kernels/contract/layout.h"
#include "kernels/launch/host_launch.h"

#define POPULATE_FROM_BYTES (16 << 20)
#define DIRTY_STACK_BYTES (64 << 10)

/* The linker has resolved every symbol, so a failure to load is not the override's fault. */
static int load(int fd, void **code, Ovd__ChildVerdict *verdict, struct error *err)
{
    *verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
    return role_load_code(fd, code, err);
}

static void unload(int fd, void *code)
{
    progress_mark(PHASE_LOADING);
    role_unload_code(fd, code);
    progress_mark(PHASE_OTHER);
}

/*
 * Faults large operands in ahead of the launch, so that page faults do not count against the
 * kernel's timeout.
 */
static void populate(const struct execution *execution)
{
    for (int i = 0; i < execution->op->operand_count; i++) {
        const struct ovd_operand *operand = &execution->problem->operands[i];
        uint64_t bytes = call_operand_bytes(operand);
        size_t before = (uintptr_t)execution->operands[i] % (size_t)getpagesize();

        /* Skip a sparse view, whose span is mostly pages that the kernel never touches. */
        if (bytes >= POPULATE_FROM_BYTES &&
            layout_span(&operand->layout) <= 4 * layout_elements(&operand->layout))
            madvise((char *)execution->operands[i] - before, bytes + before,
                    execution->op->operands[i].output ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
    }
}

static int allocate(uint64_t *size, int *fd, struct error *err)
{
    *fd = file_of_zeros(*size, err);
    return *fd < 0 ? ERR_SYSTEM : 0;
}

static int copy(const struct ovd_operand *operand, void *to, const void *from, struct error *err)
{
    (void)err;
    layout_copy(&operand->layout, ovd_dtype_bytes(operand->dtype), to, from);
    return 0;
}

/* Leaves NaNs where a kernel's variables will lie, which exposes one that it has not set. */
__attribute__((noinline, no_sanitize("address"))) static void dirty_stack(void)
{
    char stack[DIRTY_STACK_BYTES];

    memset(stack, 0xff, sizeof stack);
    __asm__ volatile("" : : "r"(stack) : "memory");
}

static int call_kernels(const struct execution *execution, const struct plan_memory *memory,
                        double *kernel_us, Ovd__ChildVerdict *verdict, struct error *err)
{
    ovd_host_kernel *kernels[OVD_MAX_LAUNCHES];

    *verdict = OVD__CHILD_VERDICT__CHILD_FAULT;
    if (host_launch_prepare(execution->code, execution->op, execution->plan, kernels, err))
        return ERR_DEVICE;
    if (execution->launch_context)
        dirty_stack();

    uint64_t started_ns = progress_mark(execution->phase);
    host_launch(execution->plan, kernels, execution->problem, memory);
    *kernel_us = (double)(progress_mark(PHASE_OTHER) - started_ns) / 1000;
    return 0;
}

static int run(const struct execution *execution, backend_launch *launch, double *kernel_us,
               Ovd__ChildVerdict *verdict, struct error *err)
{
    int64_t workspace_bytes = execution->plan->workspace_bytes;
    struct plan_memory memory = {0};

    *verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
    if (workspace_bytes &&
        posix_memalign(&memory.workspace, PLAN_WORKSPACE_ALIGN, (size_t)workspace_bytes))
        return error_set(err, ERR_MEMORY, "no memory for a workspace of %lld bytes",
                         (long long)workspace_bytes);
    memcpy(memory.operands, execution->operands, sizeof memory.operands);
    populate(execution);
    backup_save_or_restore(execution, &memory, copy, err);

    int rc = launch(execution, &memory, kernel_us, verdict, err);
    /* If the kernel overran its workspace, free() aborts. Blame that on the kernel. */
    progress_mark(execution->phase);
    free(memory.workspace);
    progress_mark(PHASE_OTHER);
    return rc;
}

const struct executor_backend host_backend = {
    .load = load,
    .unload = unload,
    .run = run,
    .launch = call_kernels,
    .copy = copy,
    .primitives = &host_primitives,
    .allocate = allocate,
};
