#include "kernels/ops/grouped_gemm/scales.h"

#include "base/text.h"
#include "kernels/contract/call.h"
#include "kernels/contract/dtype.h"
#include "kernels/contract/layout.h"

static struct ovd_layout row_layout(const struct gemm *gemm, bool of_a)
{
    long long sizes[] = {gemm->groups, of_a ? gemm->m : gemm->n};
    int shared = gemm->form == (of_a ? GEMM_FORM_M : GEMM_FORM_N);

    if (gemm->form == GEMM_FORM_K)
        return layout_contiguous(1, (long long[]){sizes[0] * sizes[1]});
    return layout_contiguous(2 - shared, sizes + shared);
}

static long long blocks_in(long long size)
{
    return (size + GEMM_SCALE_BLOCK - 1) / GEMM_SCALE_BLOCK;
}

static struct ovd_layout block_layout(const struct gemm *gemm, bool of_a)
{
    bool by_depth = gemm->form == GEMM_FORM_K;
    long long k_blocks = by_depth ? gemm->k / GEMM_SCALE_BLOCK : blocks_in(gemm->k);
    long long a[] = {gemm->groups, gemm->m, k_blocks};
    long long b[] = {gemm->groups, k_blocks, by_depth ? gemm->n : blocks_in(gemm->n)};
    int shared = by_depth || (of_a && gemm->form == GEMM_FORM_M);

    return layout_contiguous(3 - shared, (of_a ? a : b) + shared);
}

struct ovd_layout gemm_scale_layout(const struct gemm *gemm, int scaling, int operand)
{
    bool of_a = operand == GEMM_SCALE_A;

    return scaling == GEMM_BLOCK_SCALED ? block_layout(gemm, of_a) : row_layout(gemm, of_a);
}

/* scale_a's sizes choose the scaling, so its error lists both kinds, and scale_b's only one. */
static int refuse_sizes(const struct ovd_problem *problem, const struct gemm *gemm, int index,
                        struct error *err)
{
    bool of_a = index == GEMM_SCALE_A;
    char sizes[LAYOUT_TEXT_BYTES], expected[2 * LAYOUT_TEXT_BYTES] = "";

    for (int scaling = GEMM_ROW_SCALED; scaling <= GEMM_BLOCK_SCALED; scaling++) {
        struct ovd_layout layout = gemm_scale_layout(gemm, scaling, index);

        if (scaling == gemm->scaling || (of_a && gemm->form != GEMM_FORM_N))
            text_append(expected, sizeof expected, "%s%s for %s scaling", *expected ? " or " : "",
                        layout_format(&layout, sizes), gemm_scaling_words[scaling]);
    }
    return call_mismatch(&problem->operands[index], &problem->operands[of_a ? GEMM_A : GEMM_B],
                         expected, err);
}

int gemm_check_scales(const struct ovd_problem *problem, const struct gemm *gemm, struct error *err)
{
    int dtype = problem->operands[GEMM_A].dtype;

    for (int i = GEMM_SCALE_A; i <= GEMM_SCALE_B; i++) {
        const struct ovd_operand *scale = &problem->operands[i];

        if (dtype == OVD_E4M3 && !scale->dtype)
            return error_set(err, ERR_INVALID, "tensor '%s' is missing: e4m3 needs it",
                             scale->name);
        if (dtype != OVD_E4M3 && scale->dtype)
            return error_set(err, ERR_INVALID, "tensor '%s' is only for e4m3, and a is %s",
                             scale->name, dtype_name(dtype));
    }
    if (gemm->scaling == GEMM_BLOCK_SCALED && gemm->form == GEMM_FORM_N)
        return error_set(err, ERR_INVALID,
                         "tensor 'scale_a' has a's 3 dimensions, which means block scaling: form n "
                         "takes only row scaling");
    for (int i = GEMM_SCALE_A; gemm->scaling && i <= GEMM_SCALE_B; i++) {
        struct ovd_layout expected = gemm_scale_layout(gemm, gemm->scaling, i);

        if (!layout_same_sizes(&problem->operands[i].layout, &expected))
            return refuse_sizes(problem, gemm, i, err);
    }
    return 0;
}
