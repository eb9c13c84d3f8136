/* prenorm_gemm's operands and attributes, and which calls are valid. */
#include "base/array.h"
#include "kernels/check/random.h"
#include "kernels/contract/call.h"
#include "kernels/contract/dtype.h"
#include "kernels/contract/layout.h"
#include "kernels/contract/row_layout.h"
#include "kernels/ops/prenorm_gemm/prenorm_gemm.h"

enum { M, N, K, LAYOUT, ALIGN };

static const struct op_operand OPERANDS[] = {
    [PRENORM_A] = {"a", DTYPE_BIT(OVD_BF16)},
    [PRENORM_B] = {"b", DTYPE_BIT(OVD_F32)},
    [PRENORM_OUT] = {"out", DTYPE_BIT(OVD_F32), .output = true},
    [PRENORM_SQR_SUM] = {"sqr_sum", DTYPE_BIT(OVD_F32), .output = true},
};

static const struct op_attr ATTRS[] = {
    [M] = {"m", "64", "rows of a"},
    [N] = {"n", "24", "rows of b, and columns of out"},
    [K] = {"k", "7168", "elements in a row of a or b"},
    [LAYOUT] = {"layout", "contiguous", "gaps between rows (sliced) or within them (strided)",
                row_layout_words},
    [ALIGN] = {"align", "16", "the alignment of every tensor but sqr_sum, in bytes",
               .alignment = true},
};

static const char *const CUDA_SAMPLE_SHAPES[] = {
    "m=13 n=24 k=7168",
    "m=137 n=24 k=28672",
    "m=4096 n=24 k=7168",
    "m=300 n=80 k=1032 layout=sliced",
    NULL,
};

static const char *const HOST_SAMPLE_SHAPES[] = {
    "m=13 n=24 k=7168",
    "m=137 n=24 k=1024",
    "m=30 n=80 k=1032 layout=sliced",
    NULL,
};

static bool has_sizes(const struct ovd_operand *operand, long long rank, const long long *sizes)
{
    struct ovd_layout expected = layout_contiguous(rank, sizes);

    return layout_same_sizes(&operand->layout, &expected);
}

static int check(const struct ovd_problem *problem, struct error *err)
{
    const struct ovd_operand *a = &problem->operands[PRENORM_A], *b = &problem->operands[PRENORM_B];
    const struct ovd_operand *out = &problem->operands[PRENORM_OUT];
    const struct ovd_operand *sqr_sum = &problem->operands[PRENORM_SQR_SUM];
    long long m = a->layout.size[0], n = b->layout.size[0], k = a->layout.size[1];
    char text[LAYOUT_TEXT_BYTES];

    if (a->layout.rank != 2)
        return error_set(err, ERR_INVALID, "tensor 'a' is %s: expected two dimensions, [M, K]",
                         layout_format(&a->layout, text));
    if (!has_sizes(b, 2, (long long[]){n, k}))
        return call_mismatch(b, a, "[N, K], with a's K", err);
    if (!has_sizes(out, 2, (long long[]){m, n})) {
        snprintf(text, sizeof text, "[%lld, %lld], the rows of a by the rows of b", m, n);
        return call_mismatch(out, a, text, err);
    }
    if (!has_sizes(sqr_sum, 1, &m))
        return call_mismatch(sqr_sum, a, "[M], one for each row of a", err);
    return 0;
}

static void describe(const struct ovd_problem *problem, int64_t *values)
{
    struct row_layout rows = row_layout_of(problem, PRENORM_SQR_SUM);

    values[M] = problem->operands[PRENORM_A].layout.size[0];
    values[N] = problem->operands[PRENORM_B].layout.size[0];
    values[K] = problem->operands[PRENORM_A].layout.size[1];
    values[LAYOUT] = rows.kind;
    values[ALIGN] = rows.align;
}

static int token_attr(const int64_t *values)
{
    (void)values;
    return M;
}

static unsigned token_dims(const struct ovd_problem *problem, int operand)
{
    (void)problem;
    return operand == PRENORM_B ? 0 : 1;
}

static void set_operand(struct call *call, int index, long long rank, const long long *sizes)
{
    call->problem.operands[index].dtype = index == PRENORM_A ? OVD_BF16 : OVD_F32;
    call->problem.operands[index].layout = layout_contiguous(rank, sizes);
}

static void add_outputs(const int64_t *values, struct call *call)
{
    const struct ovd_operand *operands = call->problem.operands;
    long long sizes[] = {operands[PRENORM_A].layout.size[0], operands[PRENORM_B].layout.size[0]};

    (void)values;
    set_operand(call, PRENORM_OUT, 2, sizes);
    set_operand(call, PRENORM_SQR_SUM, 1, sizes);
}

static int example(const int64_t *values, struct call *call, struct error *err)
{
    set_operand(call, PRENORM_A, 2, (long long[]){values[M], values[K]});
    set_operand(call, PRENORM_B, 2, (long long[]){values[N], values[K]});
    row_layout_spread(&call->problem.operands[PRENORM_A].layout, values[LAYOUT]);
    add_outputs(values, call);
    return call_misalign(call, PRENORM_A, "align", values[ALIGN], err);
}

static double multiply_adds(const struct ovd_problem *problem)
{
    const struct ovd_layout *a = &problem->operands[PRENORM_A].layout;

    return (double)layout_elements(a) * (double)problem->operands[PRENORM_B].layout.size[0];
}

const struct op prenorm_gemm_op = {
    .name = "prenorm_gemm",
    .operands = OPERANDS,
    .operand_count = ARRAY_COUNT(OPERANDS),
    .attrs = ATTRS,
    .attr_count = ARRAY_COUNT(ATTRS),
    .sample_shapes = {[BACKEND_HOST] = HOST_SAMPLE_SHAPES, [BACKEND_CUDA] = CUDA_SAMPLE_SHAPES},
    .check = check,
    .describe = describe,
    .token_attr = token_attr,
    .token_dims = token_dims,
    .example = example,
    .add_outputs = add_outputs,
    .generate = prenorm_gemm_generate,
    .round_count = filler_round_count,
    .multiply_adds = multiply_adds,
    .verify = prenorm_gemm_verify,
    .noise = prenorm_gemm_noise,
    .reference[BACKEND_HOST] = {prenorm_gemm_plan_host, .host_kernel = prenorm_gemm_host_reference,
                                .narrow = prenorm_gemm_narrow},
#if OVD_HAVE_CUDA
    .reference[BACKEND_CUDA] = {prenorm_gemm_plan_cuda, .cuda_image = prenorm_gemm_cuda_image,
                                .narrow = prenorm_gemm_narrow},
#endif
};
