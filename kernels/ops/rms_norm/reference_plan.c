/* The plans of rms_norm's references. Both take the same first arguments. */
#include <sys/param.h>

#include "kernels/ops/rms_norm/rms_norm.h"

#define MAX_BLOCKS (1 << 20)

/*
 * A row longer than ROW_LIMIT is split into parts, each a block's work. The split depends on n
 * alone, so a row's bits do not depend on the rows beside it.
 */
#define ROW_LIMIT 32768
#define PART_GRAIN 8192
#define MAX_PARTS 4096

static void pass_tensors(struct ovd_launch *launch, const struct ovd_problem *problem, int first,
                         int last)
{
    for (int i = first; i <= last; i++) {
        const struct ovd_operand *operand = &problem->operands[i];
        ovd_pass_tensor(launch, operand->dtype ? operand : NULL);
        ovd_pass_layout(launch, operand);
    }
}

static void pass_operands(struct ovd_launch *launch, const struct ovd_problem *problem)
{
    pass_tensors(launch, problem, RMS_NORM_X, RMS_NORM_RSTD);
    ovd_pass_integer(launch, problem->operands[RMS_NORM_X].dtype);
    ovd_pass_integer(launch, problem->operands[RMS_NORM_WEIGHT].dtype);
    ovd_pass_scalar(launch, problem, "eps");
    ovd_pass_integer(launch, problem->operands[RMS_NORM_Y].dtype);
    ovd_pass_scalar(launch, problem, "weight_offset");
    ovd_pass_integer(launch, problem->scalars[RMS_NORM_ROUND_BEFORE_WEIGHT].value != 0);
}

static void pass_addends(struct ovd_launch *launch, const struct ovd_problem *problem)
{
    pass_tensors(launch, problem, RMS_NORM_BIAS, RMS_NORM_RESIDUAL_OUT);
    ovd_pass_integer(launch, problem->operands[RMS_NORM_BIAS].dtype);
}

/* How many rows have anything to write. Empty rows still have an rstd. */
static int64_t rows_to_write(const struct ovd_problem *problem)
{
    const struct ovd_layout *x = &problem->operands[RMS_NORM_X].layout;

    return ovd_columns(x) || problem->operands[RMS_NORM_RSTD].dtype ? ovd_rows(x) : 0;
}

void rms_norm_plan_host(const struct ovd_problem *problem, const struct ovd_target *target,
                        struct ovd_plan *plan)
{
    (void)target;
    if (!rows_to_write(problem))
        return;

    struct ovd_launch *launch = ovd_launch(plan, "rms_norm_host_reference", 1, 1);
    pass_operands(launch, problem);
    pass_addends(launch, problem);
}

void rms_norm_plan_cuda(const struct ovd_problem *problem, const struct ovd_target *target,
                        struct ovd_plan *plan)
{
    static const char *const KERNELS[2][2] = {{"rms_norm_sum_parts", "rms_norm_scale"},
                                              {"rms_norm_add_sum_parts", "rms_norm_add_scale"}};
    bool adds =
        problem->operands[RMS_NORM_BIAS].dtype || problem->operands[RMS_NORM_RESIDUAL].dtype;
    int64_t m = rows_to_write(problem), n = ovd_columns(&problem->operands[RMS_NORM_X].layout);
    int64_t part_size =
        n > ROW_LIMIT ? howmany(n, (int64_t)MAX_PARTS * PART_GRAIN) * PART_GRAIN : ROW_LIMIT;
    int64_t parts = n > ROW_LIMIT ? howmany(n, part_size) : 1;
    uint32_t blocks = (uint32_t)MIN(m * parts, MAX_BLOCKS);
    uint32_t threads = n <= 512 ? 32 : n <= 4096 ? 128 : 256;

    (void)target;
    plan->workspace_bytes = parts > 1 ? m * parts * (int64_t)sizeof(double) : 0;
    for (int i = parts > 1 ? 0 : 1; m && i < 2; i++) {
        struct ovd_launch *launch = ovd_launch(plan, KERNELS[adds][i], blocks, threads);
        pass_operands(launch, problem);
        ovd_pass_integer(launch, m);
        ovd_pass_integer(launch, parts);
        ovd_pass_integer(launch, part_size);
        ovd_pass_workspace(launch, 0);
        if (adds)
            pass_addends(launch, problem);
    }
}
