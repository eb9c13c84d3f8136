/* rms_norm_backward's operands and attributes, and which calls are valid. */
#include <math.h>

#include "base/array.h"
#include "kernels/check/random.h"
#include "kernels/contract/call.h"
#include "kernels/contract/dtype.h"
#include "kernels/contract/layout.h"
#include "kernels/contract/row_layout.h"
#include "kernels/ops/rms_norm_backward/rms_norm_backward.h"

enum { M, N, DTYPE, WEIGHT, LAYOUT, ALIGN, DY_DTYPE, WEIGHT_OFFSET, DRESIDUAL, DX, DWEIGHT, DBIAS };

static const struct op_operand OPERANDS[] = {
    [BACKWARD_DY] = {"dy", DTYPE_FLOATS},
    [BACKWARD_X] = {"x", DTYPE_FLOATS},
    [BACKWARD_RSTD] = {"rstd", DTYPE_FLOATS},
    [BACKWARD_WEIGHT] = {"weight", DTYPE_FLOATS, .optional = true},
    [BACKWARD_DRESIDUAL] = {"dresidual", DTYPE_FLOATS, .optional = true},
    [BACKWARD_DX] = {"dx", DTYPE_FLOATS, .output = true, .optional = true},
    [BACKWARD_DWEIGHT] = {"dweight", DTYPE_FLOATS, .output = true, .optional = true},
    [BACKWARD_DBIAS] = {"dbias", DTYPE_FLOATS, .output = true, .optional = true},
};

static const struct op_scalar SCALARS[] = {
    [BACKWARD_WEIGHT_OFFSET] = {"weight_offset", 0, {-1.375, 3.5}, 2}};

static const struct op_attr ATTRS[] = {
    [M] = {"m", "64", "rows"},
    [N] = {"n", "4096", "elements in a row"},
    [DTYPE] = {"dtype", "bf16", "x's dtype", OP_FLOAT_WORDS},
    [WEIGHT] = {"weight", "dtype", "the weight's dtype", op_float_or_none_words},
    [LAYOUT] = {"layout", "contiguous", "gaps between rows (sliced) or within them (strided)",
                row_layout_words},
    [ALIGN] = {"align", "16", "the alignment of every tensor but rstd, in bytes",
               .alignment = true},
    [DY_DTYPE] = {"dy_dtype", "dtype", "dy's dtype, which is x's or f32", OP_FLOAT_WORDS},
    [WEIGHT_OFFSET] = {"weight_offset", "no", "a number to add to the weight, or whether to add 1",
                       op_flag_words, .nonzero = true},
    [DRESIDUAL] = {"dresidual", "no", "whether a residual's gradient is added to dx",
                   op_flag_words},
    [DX] = {"dx", "yes", "whether dx is written", op_flag_words},
    [DWEIGHT] = {"dweight", "weight", "dweight's dtype", op_float_or_none_words},
    [DBIAS] = {"dbias", "none", "dbias's dtype", op_float_or_none_words},
};

static const char *const CUDA_SAMPLE_SHAPES[] = {
    "m=64 n=4096 dtype=bf16",
    "m=8192 n=128 dtype=f16 weight=f32 dbias=f32",
    "m=4096 n=7168 dtype=f32 weight=none",
    "m=128 n=16384 dtype=bf16 layout=sliced dresidual=yes",
    "m=512 n=2304 dtype=bf16 dy_dtype=f32 weight_offset=yes dbias=bf16",
    "m=512 n=1024 dtype=bf16 dx=no dweight=f32",
    NULL,
};

static const char *const HOST_SAMPLE_SHAPES[] = {
    "m=64 n=4096 dtype=bf16",
    "m=1000 n=128 dtype=f16 weight=f32 dbias=f32",
    "m=50 n=7168 dtype=f32 weight=none",
    "m=16 n=16384 dtype=bf16 layout=sliced dresidual=yes",
    "m=64 n=2304 dtype=bf16 dy_dtype=f32 weight_offset=yes dbias=bf16",
    "m=64 n=1024 dtype=bf16 dx=no dweight=f32",
    NULL,
};

static bool is_one_row(int operand)
{
    return operand == BACKWARD_WEIGHT || operand == BACKWARD_DWEIGHT || operand == BACKWARD_DBIAS;
}

static bool has_one_for_each_row(const struct ovd_layout *layout, const struct ovd_layout *x)
{
    struct ovd_layout kept = *x, dropped = *x;

    kept.size[kept.rank - 1] = 1;
    dropped.rank--;
    return layout_same_sizes(layout, &kept) || layout_same_sizes(layout, &dropped);
}

/* NULL if the operand's dtype and sizes agree with x. Otherwise, what they should have been. */
static const char *misfit(const struct ovd_operand *operand, const struct ovd_operand *x)
{
    const struct ovd_layout *layout = &operand->layout;
    bool same = operand->dtype == x->dtype, wide = operand->dtype == OVD_F32;

    if (operand->index == BACKWARD_RSTD)
        return wide && has_one_for_each_row(layout, &x->layout)
                   ? NULL
                   : "f32, with x's last size left out or 1";
    if (is_one_row(operand->index))
        return (same || wide) && layout->rank == 1 && layout->size[0] == ovd_columns(&x->layout)
                   ? NULL
                   : "one row of x, in its dtype or f32";
    if (operand->index == BACKWARD_DY)
        return (same || wide) && layout_same_sizes(layout, &x->layout)
                   ? NULL
                   : "x's sizes, in its dtype or f32";
    return same && layout_same_sizes(layout, &x->layout) ? NULL : "x's dtype and sizes";
}

static int check(const struct ovd_problem *problem, struct error *err)
{
    const struct ovd_operand *operands = problem->operands, *x = &operands[BACKWARD_X];
    double offset = problem->scalars[BACKWARD_WEIGHT_OFFSET].value;
    bool writes = false;

    for (int i = 0; i < BACKWARD_OPERANDS; i++) {
        const char *expected = operands[i].dtype ? misfit(&operands[i], x) : NULL;
        if (expected)
            return call_mismatch(&operands[i], x, expected, err);
        writes |= OPERANDS[i].output && operands[i].dtype;
    }
    if (!writes)
        return error_set(err, ERR_INVALID,
                         "there is no output: expected at least one of dx, dweight and dbias");
    if (!isfinite(offset))
        return error_set(err, ERR_INVALID, "scalar 'weight_offset' is %g: expected a finite number",
                         offset);
    if (offset != 0 && !operands[BACKWARD_WEIGHT].dtype)
        return error_set(err, ERR_INVALID,
                         "scalar 'weight_offset' is %g: expected 0, as there is no weight", offset);
    return 0;
}

static void describe(const struct ovd_problem *problem, int64_t *values)
{
    const struct ovd_operand *operands = problem->operands, *x = &operands[BACKWARD_X];
    struct row_layout rows = row_layout_of(problem, BACKWARD_RSTD);

    values[M] = ovd_rows(&x->layout);
    values[N] = ovd_columns(&x->layout);
    values[DTYPE] = x->dtype - OVD_F32;
    values[WEIGHT] = operands[BACKWARD_WEIGHT].dtype;
    values[DY_DTYPE] = operands[BACKWARD_DY].dtype - OVD_F32;
    values[WEIGHT_OFFSET] = problem->scalars[BACKWARD_WEIGHT_OFFSET].value != 0;
    values[DRESIDUAL] = operands[BACKWARD_DRESIDUAL].dtype != 0;
    values[DX] = operands[BACKWARD_DX].dtype != 0;
    values[DWEIGHT] = operands[BACKWARD_DWEIGHT].dtype;
    values[DBIAS] = operands[BACKWARD_DBIAS].dtype;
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
    long long leading = problem->operands[BACKWARD_X].layout.rank - 1;

    return is_one_row(operand) ? 0 : (1U << leading) - 1;
}

/* A dtype of 0 leaves the operand out. */
static void set_operand(struct call *call, int index, int64_t dtype, long long rank,
                        const long long *sizes)
{
    struct ovd_operand *operand = &call->problem.operands[index];

    operand->dtype = (int32_t)dtype;
    if (dtype)
        operand->layout = layout_contiguous(rank, sizes);
}

static void add_outputs(const int64_t *values, struct call *call)
{
    const struct ovd_operand *operands = call->problem.operands, *x = &operands[BACKWARD_X];
    double *offset = &call->problem.scalars[BACKWARD_WEIGHT_OFFSET].value;
    long long rank = x->layout.rank;
    long long n = rank >= 1 && rank <= OVD_MAX_RANK ? ovd_columns(&x->layout) : 0;

    /* A key that gave the offset as a number has set it already. */
    if (values[WEIGHT_OFFSET] == 1 && *offset == 0)
        *offset = 1;
    set_operand(call, BACKWARD_DX, values[DX] ? x->dtype : 0, rank, x->layout.size);
    set_operand(call, BACKWARD_DWEIGHT,
                values[DWEIGHT] == SHAPE_ANY ? operands[BACKWARD_WEIGHT].dtype : values[DWEIGHT], 1,
                &n);
    set_operand(call, BACKWARD_DBIAS, values[DBIAS] == SHAPE_ANY ? 0 : values[DBIAS], 1, &n);
}

static int example(const int64_t *values, struct call *call, struct error *err)
{
    struct ovd_layout *x = &call->problem.operands[BACKWARD_X].layout;
    long long sizes[] = {values[M], values[N]};
    int64_t dtype = values[DTYPE] + OVD_F32;

    set_operand(call, BACKWARD_DY, values[DY_DTYPE] + OVD_F32, 2, sizes);
    set_operand(call, BACKWARD_X, dtype, 2, sizes);
    set_operand(call, BACKWARD_RSTD, OVD_F32, 1, sizes);
    set_operand(call, BACKWARD_WEIGHT, values[WEIGHT], 1, &sizes[1]);
    set_operand(call, BACKWARD_DRESIDUAL, values[DRESIDUAL] ? dtype : 0, 2, sizes);

    row_layout_spread(x, values[LAYOUT]);
    add_outputs(values, call);
    return call_misalign(call, BACKWARD_X, "align", values[ALIGN], err);
}

const struct op rms_norm_backward_op = {
    .name = "rms_norm_backward",
    .operands = OPERANDS,
    .operand_count = ARRAY_COUNT(OPERANDS),
    .scalars = SCALARS,
    .scalar_count = ARRAY_COUNT(SCALARS),
    .attrs = ATTRS,
    .attr_count = ARRAY_COUNT(ATTRS),
    .sample_shapes = {[BACKEND_HOST] = HOST_SAMPLE_SHAPES, [BACKEND_CUDA] = CUDA_SAMPLE_SHAPES},
    .check = check,
    .describe = describe,
    .token_attr = token_attr,
    .token_dims = token_dims,
    .example = example,
    .add_outputs = add_outputs,
    .generate = rms_norm_backward_generate,
    .round_count = filler_round_count,
    .verify = rms_norm_backward_verify,
    .noise = rms_norm_backward_noise,
    .reference[BACKEND_HOST] = {rms_norm_backward_plan_host,
                                .host_kernel = rms_norm_backward_host_reference},
#if OVD_HAVE_CUDA
    .reference[BACKEND_CUDA] = {rms_norm_backward_plan_cuda,
                                .cuda_image = rms_norm_backward_cuda_image},
#endif
};
