/* Plans are data: this checks one, and turns its slots into a kernel's arguments. */
#pragma once

#include "kernels/contract/op.h"

#define PLAN_MAX_WORKSPACE_BYTES (INT64_C(1) << 40)
#define PLAN_WORKSPACE_ALIGN 256

/* The addresses that a plan's slots stand for, as the kernel sees them. */
struct plan_memory {
    void *operands[OVD_MAX_OPERANDS];
    void *workspace;
};

/* Takes any bytes. A plan that passes is safe to compile and to bind, or has declined. */
int plan_check(const struct ovd_plan *plan, const struct op *op, enum backend backend,
               struct error *err);

/*
 * Makes a checked plan decline if no launch gets one of the call's tensors. Its
 * planner may be older than that operand, and cannot be blamed for not knowing of it.
 */
void plan_decline_if_partial(struct ovd_plan *plan, const struct op *op,
                             const struct ovd_problem *problem);

/* A layout's argument points into *problem. A tensor map's is only its number. */
void plan_bind(const struct ovd_launch *launch, const struct ovd_problem *problem,
               const struct plan_memory *memory, union ovd_arg args[OVD_MAX_SLOTS]);
