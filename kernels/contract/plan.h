/*
 * A plan is a planner's list of launches, with slots for their arguments. This checks a plan, and
 * binds its slots to one call's addresses and scalars.
 */
#pragma once

#include "kernels/contract/op.h"

#define PLAN_MAX_WORKSPACE_BYTES (INT64_C(1) << 40)
#define PLAN_WORKSPACE_ALIGN 256

/* The addresses that a plan's slots stand for, as the kernel sees them. */
struct plan_memory {
    void *operands[OVD_MAX_OPERANDS];
    void *workspace;
};

/* Accepts untrusted bytes. A plan that passes has declined, or is safe to compile and to bind. */
int plan_check(const struct ovd_plan *plan, const struct op *op, enum backend backend,
               struct error *err);

/*
 * Makes a checked plan decline if one of the call's tensors is passed to no launch. The planner may
 * be older than that operand, so this is not held against it.
 */
void plan_decline_if_partial(struct ovd_plan *plan, const struct op *op,
                             const struct ovd_problem *problem);

/* Fills in a launch's arguments. A layout's points into *problem. A tensor map's is its index. */
void plan_bind(const struct ovd_launch *launch, const struct ovd_problem *problem,
               const struct plan_memory *memory, union ovd_arg args[OVD_MAX_SLOTS]);
