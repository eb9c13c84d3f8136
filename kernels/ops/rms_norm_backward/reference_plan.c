/* The plans of rms_norm_backward's references. How work is divided depends on the sizes alone. */
#include <sys/param.h>

#include "kernels/ops/rms_norm_backward/reference_sizes.h"
#include "kernels/ops/rms_norm_backward/rms_norm_backward.h"

#define MAX_BLOCKS (1 << 20)

/* For dx, a long row is split into parts of at least PART_GRAIN elements. */
#define PART_GRAIN 16384
#define MAX_PARTS 4096

/* For dweight and dbias: the number of blocks to aim for, and the fewest rows for a thread. */
#define SUM_BLOCKS 1024
#define MIN_THREAD_ROWS 8

/* Three arguments for each operand, and then the scalar. */
static void pass_call(struct ovd_launch *launch, const struct ovd_problem *problem)
{
    for (int i = 0; i < BACKWARD_OPERANDS; i++) {
        const struct ovd_operand *operand = &problem->operands[i];
        ovd_pass_tensor(launch, operand->dtype ? operand : NULL);
        ovd_pass_layout(launch, operand);
        ovd_pass_integer(launch, operand->dtype);
    }
    ovd_pass_scalar(launch, problem, "weight_offset");
}

void rms_norm_backward_plan_host(const struct ovd_problem *problem, const struct ovd_target *target,
                                 struct ovd_plan *plan)
{
    (void)target;
    pass_call(ovd_launch(plan, "rms_norm_backward_host_reference", 1, 1), problem);
}

/* The work is split into `pieces` of `size`, whose partial sums go to the workspace. */
struct division {
    int64_t m, pieces, size, lanes;
};

static void add_launch(struct ovd_plan *plan, const struct ovd_problem *problem, const char *kernel,
                       int64_t blocks, uint32_t threads, struct division division)
{
    struct ovd_launch *launch =
        ovd_launch(plan, kernel, (uint32_t)MIN(blocks, MAX_BLOCKS), threads);

    pass_call(launch, problem);
    ovd_pass_integer(launch, division.m);
    ovd_pass_integer(launch, division.pieces);
    ovd_pass_integer(launch, division.size);
    ovd_pass_integer(launch, division.lanes);
    ovd_pass_workspace(launch, 0);
}

/* dx is done with the workspace before the sums over rows begin, so they share it. */
static void reserve(struct ovd_plan *plan, int64_t doubles)
{
    plan->workspace_bytes = MAX(plan->workspace_bytes, doubles * (int64_t)sizeof(double));
}

static void plan_rows(const struct ovd_problem *problem, int64_t m, int64_t n,
                      struct ovd_plan *plan)
{
    int64_t size = howmany(n, (int64_t)MAX_PARTS * PART_GRAIN) * PART_GRAIN;
    struct division parts = {m, howmany(n, size), size};
    uint32_t threads = n <= 512 ? 32 : n <= 4096 ? 128 : BACKWARD_THREADS;

    if (parts.pieces > 1) {
        reserve(plan, m * parts.pieces);
        add_launch(plan, problem, "rms_norm_backward_dots", m * parts.pieces, threads, parts);
    }
    add_launch(plan, problem, "rms_norm_backward_dx", m * parts.pieces, threads, parts);
}

static void plan_columns(const struct ovd_problem *problem, int64_t m, int64_t n,
                         struct ovd_plan *plan)
{
    struct division bands = {m, .lanes = 32};

    while (bands.lanes > 1 && bands.lanes / 2 * BACKWARD_PACK >= n)
        bands.lanes /= 2;

    int64_t tiles = howmany(n, bands.lanes * BACKWARD_PACK);
    int64_t worthwhile = m / (BACKWARD_THREADS / bands.lanes * MIN_THREAD_ROWS);

    /* With no rows there is still one band, which writes the zeros. */
    bands.pieces = MAX(1, MIN(worthwhile, SUM_BLOCKS / tiles));
    bands.size = howmany(m, bands.pieces);
    add_launch(plan, problem, "rms_norm_backward_bands", tiles * bands.pieces, BACKWARD_THREADS,
               bands);
    if (bands.pieces > 1) {
        reserve(plan, 2 * n * bands.pieces);
        add_launch(plan, problem, "rms_norm_backward_totals", howmany(n, BACKWARD_THREADS / 32),
                   BACKWARD_THREADS, bands);
    }
}

void rms_norm_backward_plan_cuda(const struct ovd_problem *problem, const struct ovd_target *target,
                                 struct ovd_plan *plan)
{
    const struct ovd_operand *operands = problem->operands;
    int64_t m = ovd_rows(&operands[BACKWARD_X].layout);
    int64_t n = ovd_columns(&operands[BACKWARD_X].layout);

    (void)target;
    if (m && n && operands[BACKWARD_DX].dtype)
        plan_rows(problem, m, n, plan);
    if (n && (operands[BACKWARD_DWEIGHT].dtype || operands[BACKWARD_DBIAS].dtype))
        plan_columns(problem, m, n, plan);
}
