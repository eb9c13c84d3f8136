#include "kernels/ops/grouped_gemm/grouped_gemm.h"

#include "kernels/contract/layout.h"

const char *const gemm_scaling_words[] = {"none", "row", "block", NULL};

struct gemm gemm_of(const struct ovd_problem *problem)
{
    const struct ovd_operand *operands = problem->operands;
    const struct ovd_layout *a = &operands[GEMM_A].layout, *b = &operands[GEMM_B].layout;
    int whole = operands[GEMM_COUNTS].dtype ? GEMM_FORM_MASKED : GEMM_FORM_BATCHED;
    int form = a->rank == 2 ? (b->rank == 2 ? GEMM_FORM_K : GEMM_FORM_M)
                            : (b->rank == 2 ? GEMM_FORM_N : whole);
    struct gemm gemm = gemm_from_layouts(form, a, b, &operands[GEMM_OUT].layout,
                                         &operands[gemm_bounds_index(problem)].layout);

    if (operands[GEMM_SCALE_A].dtype)
        gemm_set_scales(&gemm, a, &operands[GEMM_SCALE_A].layout, &operands[GEMM_SCALE_B].layout);
    return gemm;
}

struct ovd_layout gemm_out_layout(const struct gemm *gemm)
{
    long long sizes[] = {gemm->groups, gemm->m, gemm->n};
    int shared = gemm_shares_out(gemm);

    return layout_contiguous(3 - shared, sizes + shared);
}
