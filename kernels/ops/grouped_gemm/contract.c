/* grouped_gemm's operands and attributes, and which calls are valid. */
#include "base/array.h"
#include "kernels/contract/call.h"
#include "kernels/contract/dtype.h"
#include "kernels/contract/layout.h"
#include "kernels/ops/grouped_gemm/grouped_gemm.h"
#include "kernels/ops/grouped_gemm/scales.h"

static const struct op_operand OPERANDS[] = {
    [GEMM_A] = {"a", DTYPE_FLOATS | DTYPE_BIT(OVD_E4M3)},
    [GEMM_B] = {"b", DTYPE_FLOATS | DTYPE_BIT(OVD_E4M3)},
    [GEMM_OFFS] = {"offs", DTYPE_BIT(OVD_I32), .optional = true},
    [GEMM_COUNTS] = {"counts", DTYPE_BIT(OVD_I32), .optional = true},
    [GEMM_OUT] = {"out", DTYPE_FLOATS, .output = true},
    [GEMM_SCALE_A] = {"scale_a", DTYPE_BIT(OVD_F32), .optional = true},
    [GEMM_SCALE_B] = {"scale_b", DTYPE_BIT(OVD_F32), .optional = true},
};

static const struct op_scalar SCALARS[] = {[GEMM_ACCUMULATE] = {"accumulate", 0}};

static const char *const FORMS[] = {"m", "k", "n", "batched", "masked", NULL};
static const char *const DTYPES[] = {"f32", "f16", "bf16", [GEMM_DTYPE_E4M3] = "e4m3", NULL};
static const char *const LAYOUTS[] = {"row", "column", "strided", NULL};

static const struct op_attr ATTRS[] = {
    [GEMM_ATTR_FORM] = {"form", "m", "what the groups divide", FORMS},
    [GEMM_ATTR_GROUPS] = {"groups", "8", "the number of groups"},
    [GEMM_ATTR_M] = {"m", "1024", "rows of a and out"},
    [GEMM_ATTR_N] = {"n", "512", "columns of b and out"},
    [GEMM_ATTR_K] = {"k", "512", "columns of a, and rows of b"},
    [GEMM_ATTR_DTYPE] = {"dtype", "bf16", "the dtype of a and b", DTYPES},
    [GEMM_ATTR_SCALING] = {"scaling", "none", "for e4m3, where none means block, or row in form n",
                           gemm_scaling_words},
    [GEMM_ATTR_OUT_DTYPE] = {"out_dtype", NULL, "as dtype, bf16 for e4m3, or f32 to accumulate",
                             OP_FLOAT_WORDS},
    [GEMM_ATTR_ACCUMULATE] = {"accumulate", "no", "whether out is added to", op_flag_words},
    [GEMM_ATTR_A_LAYOUT] = {"a_layout", "row", "a's order in memory", LAYOUTS},
    [GEMM_ATTR_B_LAYOUT] = {"b_layout", "row", "b's order in memory", LAYOUTS},
    [GEMM_ATTR_OUT_LAYOUT] = {"out_layout", "row", "out's order in memory", LAYOUTS},
    [GEMM_ATTR_ALIGN] = {"align", "16", "the alignment of the rows or columns of a and b, in bytes",
                         .alignment = true},
    [GEMM_ATTR_OUT_ALIGN] = {"out_align", "16", "the same for out", .alignment = true},
};

static const char *const CUDA_SAMPLE_SHAPES[] = {
    "form=m groups=8 m=16384 n=4096 k=2048 b_layout=column",
    "form=k groups=8 m=4096 n=2048 k=8192 a_layout=column accumulate=yes",
    "form=n groups=4 m=100 n=300 k=77 dtype=f16 align=2",
    "form=batched groups=4 m=256 n=256 k=512 dtype=f16 out_dtype=f32",
    "form=masked groups=32 m=512 n=4096 k=2048 b_layout=column",
    "form=m groups=8 m=16384 n=4096 k=2048 dtype=e4m3 scaling=block b_layout=column",
    "form=k groups=8 m=4096 n=2048 k=8192 dtype=e4m3 scaling=row b_layout=column",
    NULL,
};

static const char *const HOST_SAMPLE_SHAPES[] = {
    "form=m groups=8 m=500 n=256 k=128 b_layout=column",
    "form=k groups=8 m=128 n=64 k=500 a_layout=column accumulate=yes",
    "form=n groups=4 m=100 n=300 k=77 dtype=f16 align=2",
    "form=batched groups=4 m=64 n=64 k=128 dtype=f32",
    "form=masked groups=8 m=50 n=128 k=128 b_layout=column",
    "form=m groups=4 m=100 n=200 k=300 dtype=e4m3 scaling=block b_layout=column",
    NULL,
};

static int check_ranks(const struct ovd_problem *problem, struct error *err)
{
    char sizes[LAYOUT_TEXT_BYTES];

    for (int i = GEMM_A; i <= GEMM_COUNTS; i++) {
        const struct ovd_operand *operand = &problem->operands[i];
        long long rank = operand->layout.rank;
        bool matrix = i <= GEMM_B;

        if (operand->dtype && (matrix ? rank != 2 && rank != 3 : rank != 1))
            return error_set(err, ERR_INVALID, "tensor '%s' is %s: expected %s", operand->name,
                             layout_format(&operand->layout, sizes),
                             matrix ? "2 or 3 dimensions" : "1 dimension");
    }
    return 0;
}

static int check_groups(const struct ovd_problem *problem, const struct gemm *gemm,
                        struct error *err)
{
    const struct ovd_operand *operands = problem->operands;
    const struct ovd_operand *source = &operands[gemm_bounds_index(problem)];
    bool divided = gemm->form < GEMM_FORM_BATCHED;

    if (divided && operands[GEMM_COUNTS].dtype)
        return error_set(err, ERR_INVALID,
                         "tensor 'counts' needs a and b of 3 dimensions: form %s takes 'offs'",
                         FORMS[gemm->form]);
    if (divided && !operands[GEMM_OFFS].dtype)
        return error_set(err, ERR_INVALID, "tensor 'offs' is missing: form %s needs it",
                         FORMS[gemm->form]);
    if (!divided && operands[GEMM_OFFS].dtype)
        return error_set(err, ERR_INVALID,
                         "tensor 'offs' has nothing to divide, as a and b both have 3 dimensions");
    for (int i = GEMM_A; i <= GEMM_B; i++) {
        if (operands[i].layout.rank == 3 && operands[i].layout.size[0] != gemm->groups)
            return call_mismatch(&operands[i], source->dtype ? source : &operands[GEMM_A],
                                 "the same number of groups", err);
    }
    if (gemm->groups > GEMM_MAX_GROUPS)
        return error_set(err, ERR_LIMIT, "%lld groups is over the limit of %d", gemm->groups,
                         GEMM_MAX_GROUPS);
    return 0;
}

static int check_out(const struct ovd_problem *problem, const struct gemm *gemm, struct error *err)
{
    const struct ovd_operand *a = &problem->operands[GEMM_A], *out = &problem->operands[GEMM_OUT];
    double accumulate = problem->scalars[GEMM_ACCUMULATE].value;
    struct ovd_layout expected = gemm_out_layout(gemm);
    char sizes[LAYOUT_TEXT_BYTES];

    if (!layout_same_sizes(&out->layout, &expected))
        return call_mismatch(out, a, layout_format(&expected, sizes), err);
    if (out->dtype != gemm_out_dtype(a->dtype) && out->dtype != OVD_F32)
        return call_mismatch(out, a, a->dtype == OVD_E4M3 ? "bf16 or f32" : "a's dtype or f32",
                             err);
    if (accumulate != 0 && accumulate != 1)
        return error_set(err, ERR_INVALID, "scalar 'accumulate' is %g: expected 0 or 1",
                         accumulate);
    if (accumulate != 0 && out->dtype != OVD_F32)
        return error_set(err, ERR_INVALID, "tensor 'out' is %s: accumulate needs f32",
                         dtype_name(out->dtype));
    return 0;
}

static int check(const struct ovd_problem *problem, struct error *err)
{
    const struct ovd_operand *a = &problem->operands[GEMM_A], *b = &problem->operands[GEMM_B];

    if (check_ranks(problem, err))
        return ERR_INVALID;

    struct gemm gemm = gemm_of(problem);
    if (b->dtype != a->dtype)
        return call_mismatch(b, a, "the same dtype", err);
    if (b->layout.size[b->layout.rank - 2] != gemm.k)
        return call_mismatch(b, a, "as many rows as a has columns", err);

    int rc = check_groups(problem, &gemm, err);
    if (!rc)
        rc = gemm_check_scales(problem, &gemm, err);
    return rc ? rc : check_out(problem, &gemm, err);
}

static bool updates(const struct ovd_problem *problem, int output)
{
    (void)output;
    return gemm_updates_out(problem);
}

static int token_attr(const int64_t *values)
{
    int64_t form = values[GEMM_ATTR_FORM];

    return form == GEMM_FORM_K ? GEMM_ATTR_K : form == GEMM_FORM_N ? GEMM_ATTR_N : GEMM_ATTR_M;
}

static unsigned token_dims(const struct ovd_problem *problem, int operand)
{
    enum { FIRST = 1, SECOND = 2 };
    static const unsigned DIMS[][GEMM_OPERANDS] = {
        [GEMM_FORM_M] = {[GEMM_A] = FIRST, [GEMM_OUT] = FIRST, [GEMM_SCALE_A] = FIRST},
        [GEMM_FORM_K] =
            {[GEMM_A] = SECOND, [GEMM_B] = FIRST, [GEMM_SCALE_A] = SECOND, [GEMM_SCALE_B] = FIRST},
        [GEMM_FORM_N] = {[GEMM_B] = SECOND, [GEMM_OUT] = SECOND, [GEMM_SCALE_B] = FIRST},
        [GEMM_FORM_BATCHED] = {[GEMM_A] = SECOND, [GEMM_OUT] = SECOND, [GEMM_SCALE_A] = SECOND},
        [GEMM_FORM_MASKED] = {[GEMM_A] = SECOND, [GEMM_OUT] = SECOND, [GEMM_SCALE_A] = SECOND},
    };
    struct gemm gemm = gemm_of(problem);

    if (operand >= GEMM_SCALE_A && gemm.form == GEMM_FORM_K && gemm.scaling == GEMM_ROW_SCALED)
        return 0;
    return DIMS[gemm.form][operand];
}

static int64_t token_block(const struct ovd_problem *problem, int operand)
{
    return operand >= GEMM_SCALE_A && gemm_of(problem).form == GEMM_FORM_K ? GEMM_SCALE_BLOCK : 1;
}

static double multiply_adds(const struct ovd_problem *problem)
{
    struct gemm gemm = gemm_of(problem);
    bool whole = gemm.form == GEMM_FORM_BATCHED || gemm.form == GEMM_FORM_MASKED;

    return (double)(whole ? gemm.groups : 1) * (double)gemm.m * (double)gemm.n * (double)gemm.k;
}

const struct op grouped_gemm_op = {
    .name = "grouped_gemm",
    .operands = OPERANDS,
    .operand_count = ARRAY_COUNT(OPERANDS),
    .scalars = SCALARS,
    .scalar_count = ARRAY_COUNT(SCALARS),
    .attrs = ATTRS,
    .attr_count = ARRAY_COUNT(ATTRS),
    .sample_shapes = {[BACKEND_HOST] = HOST_SAMPLE_SHAPES, [BACKEND_CUDA] = CUDA_SAMPLE_SHAPES},
    .check = check,
    .updates = updates,
    .describe = gemm_describe,
    .token_attr = token_attr,
    .token_dims = token_dims,
    .token_block = token_block,
    .example = gemm_example,
    .add_outputs = gemm_add_outputs,
    .generate = gemm_generate,
    .round_count = gemm_round_count,
    .multiply_adds = multiply_adds,
    .verify = gemm_verify,
    .noise = gemm_noise,
    .reference[BACKEND_HOST] = {gemm_plan_host, .host_kernel = gemm_host_reference,
                                .narrow = gemm_narrow},
#if OVD_HAVE_CUDA
    .reference[BACKEND_CUDA] = {gemm_plan_cuda, .cuda_image = grouped_gemm_cuda_image,
                                .narrow = gemm_narrow},
#endif
};
