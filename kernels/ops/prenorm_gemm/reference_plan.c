/* The plans of prenorm_gemm's references. How work is divided depends on the sizes alone. */
#include <sys/param.h>

#include "kernels/contract/portable.h"
#include "kernels/ops/prenorm_gemm/prenorm_gemm.h"
#include "kernels/ops/prenorm_gemm/reference_sizes.h"

#define MAX_BLOCKS (1 << 20)

/*
 * When there are few tiles, each is split along K, to make up to BUSY_BLOCKS parts in all. A part's
 * length is a multiple of PART_GRAIN.
 */
#define BUSY_BLOCKS 512
#define PART_GRAIN 512

static struct ovd_launch *add_launch(struct ovd_plan *plan, const struct ovd_problem *problem,
                                     const char *kernel, int64_t blocks)
{
    struct ovd_launch *launch =
        ovd_launch(plan, kernel, (uint32_t)MIN(blocks, MAX_BLOCKS), PRENORM_THREADS);

    for (int i = 0; i < PRENORM_OPERANDS; i++) {
        ovd_pass_tensor(launch, &problem->operands[i]);
        ovd_pass_layout(launch, &problem->operands[i]);
    }
    ovd_pass_integer(launch, 0);
    ovd_pass_integer(launch, problem->operands[PRENORM_A].layout.size[0]);
    return launch;
}

/* A range of rows that holds every element of an output within this part. */
static struct offset_range rows_of(const struct ovd_layout *layout, struct offset_range part)
{
    int64_t stride = layout->stride[0], m = layout->size[0];
    int64_t last_in_row = layout->rank == 2 ? (layout->size[1] - 1) * layout->stride[1] : 0;

    if (m == 1)
        return (struct offset_range){0, m};
    return (struct offset_range){MAX(0, part.first - last_in_row) / stride,
                                 MIN(m, howmany(part.end, stride))};
}

void prenorm_gemm_narrow(const struct ovd_problem *problem, const struct offset_range *parts,
                         struct ovd_plan *plan)
{
    struct offset_range rows = {problem->operands[PRENORM_A].layout.size[0], 0};

    for (int i = PRENORM_OUT; i <= PRENORM_SQR_SUM; i++) {
        if (parts[i].first == parts[i].end)
            continue;

        struct offset_range own = rows_of(&problem->operands[i].layout, parts[i]);
        rows = (struct offset_range){MIN(rows.first, own.first), MAX(rows.end, own.end)};
    }
    for (uint32_t i = 0; i < plan->launch_count; i++) {
        plan->launches[i].slots[PRENORM_ROWS_SLOT].value = rows.first;
        plan->launches[i].slots[PRENORM_ROWS_SLOT + 1].value = rows.end;
    }
}

void prenorm_gemm_plan_host(const struct ovd_problem *problem, const struct ovd_target *target,
                            struct ovd_plan *plan)
{
    (void)target;
    add_launch(plan, problem, "prenorm_gemm_host_reference", 1);
}

struct division {
    int64_t across, parts, part_size;
};

static void pass_division(struct ovd_launch *launch, struct division division)
{
    ovd_pass_integer(launch, division.across);
    ovd_pass_integer(launch, division.parts);
    ovd_pass_integer(launch, division.part_size);
    ovd_pass_workspace(launch, 0);
}

void prenorm_gemm_plan_cuda(const struct ovd_problem *problem, const struct ovd_target *target,
                            struct ovd_plan *plan)
{
    const struct ovd_layout *a = &problem->operands[PRENORM_A].layout;
    int64_t m = a->size[0], n = problem->operands[PRENORM_B].layout.size[0], k = a->size[1];

    (void)target;
    if (!m)
        return;

    /* With no columns or no terms, the outputs must still be written, so keep one tile and part. */
    int64_t across = MAX(1, howmany(n, PRENORM_COLUMNS)), grains = MAX(1, howmany(k, PART_GRAIN));
    int64_t tiles = howmany(m, PRENORM_ROWS) * across, most_parts = MAX(1, BUSY_BLOCKS / tiles);
    int64_t each = howmany(grains, most_parts);
    struct division division = {across, howmany(grains, each), each * PART_GRAIN};
    int64_t items = tiles * division.parts;

    pass_division(add_launch(plan, problem, "prenorm_gemm_parts", items), division);
    if (division.parts > 1) {
        plan->workspace_bytes = items * (int64_t)sizeof(double[PRENORM_SUMS]);
        pass_division(add_launch(plan, problem, "prenorm_gemm_totals", tiles), division);
    }
}
