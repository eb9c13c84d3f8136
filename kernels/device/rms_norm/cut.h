/* For planners: how a row is shared out among threads. seat.cuh is the kernels' side of it. */
#ifndef CUT_H
#define CUT_H

#include "operands.h"

#define WARP 32
#define PORTABLE_CLUSTER 8
#define STATIC_SHARED_BYTES 8192 /* more than any of the kernels declares */

enum pass { ONLY_PASS, SUM_PASS, APPLY_PASS };

struct cut {
    int64_t parts, lanes, held, teams;
    int cluster, two_passes;
};

static inline int64_t divide_up(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

static inline int64_t smaller(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t larger(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline int64_t packs_of(const struct ovd_operand *x)
{
    return divide_up(ovd_columns(&x->layout), PACK_BYTES / ovd_dtype_bytes(x->dtype));
}

/* The packs of `operand` that go with one of x. */
static inline int64_t width_of(const struct ovd_operand *operand, const struct ovd_operand *x)
{
    return operand ? ovd_dtype_bytes(operand->dtype) / ovd_dtype_bytes(x->dtype) : 0;
}

/* A cluster lies within one group of multiprocessors. Only the largest GPUs have groups of 16. */
static inline int64_t cluster_limit(const struct ovd_target *target)
{
    if (target->sm < 90)
        return 1;
    return target->sm < 110 && target->multiprocessors >= 128 ? 16 : PORTABLE_CLUSTER;
}

/*
 * Cuts `packs` into at most `parts` parts, for teams of about `lanes` threads: a power of two
 * within a warp, or whole warps. Teams that have a whole row fill a block of up to `threads`.
 */
static inline struct cut cut_row(int64_t packs, int64_t parts, int64_t lanes, int64_t threads)
{
    struct cut cut = {.lanes = 1};

    while (cut.lanes < lanes && cut.lanes < WARP)
        cut.lanes *= 2;
    cut.lanes *= divide_up(lanes, cut.lanes);
    cut.held = divide_up(packs, parts * cut.lanes);
    cut.parts = divide_up(packs, cut.lanes * cut.held);
    cut.teams = cut.parts == 1 && cut.lanes < threads ? threads / cut.lanes : 1;
    return cut;
}

/* A block's windows on a tensor that is `width` packs wide for each of x's. */
static inline int64_t window_bytes(const struct cut *cut, int64_t width, int shifted)
{
    int64_t slack = !shifted ? 0 : cut->lanes >= WARP ? 8 : smaller(cut->lanes, 2);

    return width ? cut->teams * (cut->lanes * cut->held * width + slack) * PACK_BYTES : 0;
}

static inline void define_cut(struct ovd_plan *plan, const struct ovd_operand *x,
                              const struct cut *cut, const struct row_tensors *tensors)
{
    ovd_define(plan, "N", ovd_columns(&x->layout));
    ovd_define(plan, "DTYPE", x->dtype);
    ovd_define(plan, "PARTS", cut->parts);
    ovd_define(plan, "LANES", cut->lanes);
    ovd_define(plan, "HELD", cut->held);
    ovd_define(plan, "THREADS", cut->lanes * cut->teams);
    ovd_define(plan, "CLUSTER", cut->cluster);
    ovd_define(plan, "TWO_PASSES", cut->two_passes);
    ovd_define(plan, "SLICED", tensors->sliced);
    ovd_define(plan, "SHIFTED", tensors->shifted);
}

/* A launch of a kernel that calls await_earlier_kernel(). */
static inline struct ovd_launch *launch_early(struct ovd_plan *plan,
                                              const struct ovd_target *target, const char *kernel,
                                              int64_t blocks, int64_t threads)
{
    struct ovd_launch *launch = ovd_launch(plan, kernel, (uint32_t)blocks, (uint32_t)threads);

    launch->early_start = target->sm >= 90;
    return launch;
}

/* The workspace starts with a sum for each part of each row, and then a total for each row. */
static inline int64_t sums_bytes(const struct cut *cut, int64_t m)
{
    return cut->two_passes ? m * (cut->parts + 1) * (int64_t)sizeof(float) : 0;
}

static inline void pass_sums(struct ovd_launch *launch, const struct cut *cut, int64_t m)
{
    if (cut->two_passes) {
        ovd_pass_workspace(launch, 0);
        ovd_pass_workspace(launch, m * cut->parts * (int64_t)sizeof(float));
    } else {
        ovd_pass_tensor(launch, NULL);
        ovd_pass_tensor(launch, NULL);
    }
}

static inline void launch_totals(struct ovd_plan *plan, const struct ovd_target *target,
                                 const struct cut *cut, int64_t m)
{
    pass_sums(launch_early(plan, target, "row_totals", m, cut->lanes), cut, m);
}

#endif /* CUT_H */
