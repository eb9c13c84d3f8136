/* The plans of grouped_gemm's references. Both take the same arguments. */
#include "kernels/contract/layout.h"
#include "kernels/ops/grouped_gemm/grouped_gemm.h"

/* Each block walks all the groups, so launch only enough blocks to balance the work. */
#define BLOCKS_PER_MULTIPROCESSOR 4

/* The first of the two arguments that give the part of out to write. */
#define PART_SLOT 12

static void add_launch(const struct ovd_problem *problem, const char *kernel, uint32_t blocks,
                       struct ovd_plan *plan)
{
    const int order[] = {GEMM_A, GEMM_B, GEMM_OUT, gemm_bounds_index(problem)};

    if (layout_elements(&problem->operands[GEMM_OUT].layout) == 0)
        return;

    struct ovd_launch *launch = ovd_launch(plan, kernel, blocks, GEMM_CUDA_THREADS);
    for (int i = 0; i < 4; i++) {
        const struct ovd_operand *operand = &problem->operands[order[i]];
        ovd_pass_tensor(launch, operand->dtype ? operand : NULL);
        ovd_pass_layout(launch, operand);
    }
    ovd_pass_integer(launch, gemm_of(problem).form);
    ovd_pass_integer(launch, problem->operands[GEMM_A].dtype);
    ovd_pass_integer(launch, problem->operands[GEMM_OUT].dtype);
    ovd_pass_integer(launch, gemm_accumulates(problem));
    ovd_pass_integer(launch, 0);
    ovd_pass_integer(launch, INT64_MAX);
    for (int i = GEMM_SCALE_A; i <= GEMM_SCALE_B && problem->operands[i].dtype; i++) {
        ovd_pass_tensor(launch, &problem->operands[i]);
        ovd_pass_layout(launch, &problem->operands[i]);
    }
}

void gemm_narrow(const struct ovd_problem *problem, const struct offset_range *parts,
                 struct ovd_plan *plan)
{
    (void)problem;
    plan->launches[0].slots[PART_SLOT].value = parts[GEMM_OUT].first;
    plan->launches[0].slots[PART_SLOT + 1].value = parts[GEMM_OUT].end;
}

void gemm_plan_host(const struct ovd_problem *problem, const struct ovd_target *target,
                    struct ovd_plan *plan)
{
    (void)target;
    add_launch(problem, "gemm_host_reference", 1, plan);
}

void gemm_plan_cuda(const struct ovd_problem *problem, const struct ovd_target *target,
                    struct ovd_plan *plan)
{
    add_launch(problem, gemm_of(problem).scaling ? "grouped_gemm_scaled" : "grouped_gemm",
               (uint32_t)target->multiprocessors * BLOCKS_PER_MULTIPROCESSOR, plan);
}
