/* rms_norm's operands and attributes, and which calls are valid. */
#include <math.h>

#include "base/array.h"
#include "kernels/check/random.h"
#include "kernels/contract/call.h"
#include "kernels/contract/dtype.h"
#include "kernels/contract/layout.h"
#include "kernels/contract/row_layout.h"
#include "kernels/ops/rms_norm/rms_norm.h"

enum {
    M,
    N,
    DTYPE,
    WEIGHT,
    RSTD,
    LAYOUT,
    ALIGN,
    OUT_DTYPE,
    WEIGHT_OFFSET,
    ROUND_BEFORE_WEIGHT,
    BIAS,
    RESIDUAL,
    IN_PLACE,
};
enum { REPLACES_NONE, REPLACES_ALL, REPLACES_X, REPLACES_RESIDUAL };

static const struct op_operand OPERANDS[] = {
    [RMS_NORM_X] = {"x", DTYPE_FLOATS},
    [RMS_NORM_WEIGHT] = {"weight", DTYPE_FLOATS, .optional = true},
    [RMS_NORM_Y] = {"y", DTYPE_FLOATS, .output = true, .may_replace = "x"},
    [RMS_NORM_RSTD] = {"rstd", DTYPE_FLOATS, .output = true, .optional = true},
    [RMS_NORM_BIAS] = {"bias", DTYPE_FLOATS, .optional = true},
    [RMS_NORM_RESIDUAL] = {"residual", DTYPE_FLOATS, .optional = true},
    [RMS_NORM_RESIDUAL_OUT] = {"residual_out", DTYPE_FLOATS, .output = true, .optional = true,
                               .may_replace = "residual"},
};

static const struct op_scalar SCALARS[] = {
    [RMS_NORM_EPS] = {"eps", 1e-6, {0.25, 1e-12, 1e-5}, 3},
    [RMS_NORM_WEIGHT_OFFSET] = {"weight_offset", 0, {-1.375, 3.5}, 2},
    [RMS_NORM_ROUND_BEFORE_WEIGHT] = {"round_before_weight", 0},
};

static const char *const REPLACED[] = {"no", "yes", "x", "residual", NULL};

static const struct op_attr ATTRS[] = {
    [M] = {"m", "64", "rows"},
    [N] = {"n", "4096", "elements in a row"},
    [DTYPE] = {"dtype", "bf16", "x's dtype", OP_FLOAT_WORDS},
    [WEIGHT] = {"weight", "dtype", "the weight's dtype", op_float_or_none_words},
    [RSTD] = {"rstd", "yes", "whether rstd is written", op_flag_words},
    [LAYOUT] = {"layout", "contiguous", "gaps between rows (sliced) or within them (strided)",
                row_layout_words},
    [ALIGN] = {"align", "16", "the alignment of every tensor but rstd, in bytes",
               .alignment = true},
    [OUT_DTYPE] = {"out_dtype", "dtype", "y's dtype, which is x's or f32", OP_FLOAT_WORDS,
                   .implied = true},
    [WEIGHT_OFFSET] = {"weight_offset", "no", "a number to add to the weight, or whether to add 1",
                       op_flag_words, .nonzero = true},
    [ROUND_BEFORE_WEIGHT] = {"round_before_weight", "no",
                             "whether x * rstd is rounded to x's dtype", op_flag_words},
    [BIAS] = {"bias", "none", "the bias's dtype", op_float_or_none_words},
    [RESIDUAL] = {"residual", "no", "whether a residual is added to x first", op_flag_words},
    [IN_PLACE] = {"in_place", "no", "whether x and any residual are written over, or which one is",
                  REPLACED},
};

static const char *const CUDA_SAMPLE_SHAPES[] = {
    "m=64 n=4096 dtype=bf16",
    "m=8192 n=128 dtype=f16 weight=f32",
    "m=8192 n=7168 dtype=f32 weight=none rstd=no",
    "m=128 n=16384 dtype=bf16 layout=sliced",
    "m=512 n=4096 dtype=bf16 weight=f32 out_dtype=f32 round_before_weight=yes",
    "m=512 n=2304 dtype=bf16 weight_offset=yes",
    "m=512 n=1024 dtype=f16 bias=f32 residual=yes",
    "m=512 n=4096 dtype=bf16 residual=yes in_place=yes",
    NULL,
};

static const char *const HOST_SAMPLE_SHAPES[] = {
    "m=64 n=4096 dtype=bf16",
    "m=1000 n=128 dtype=f16 weight=f32",
    "m=100 n=7168 dtype=f32 weight=none rstd=no",
    "m=16 n=16384 dtype=bf16 layout=sliced",
    "m=64 n=4096 dtype=bf16 weight=f32 out_dtype=f32 round_before_weight=yes",
    "m=64 n=2304 dtype=bf16 weight_offset=yes",
    "m=64 n=1024 dtype=f16 bias=f32 residual=yes",
    "m=64 n=4096 dtype=bf16 residual=yes in_place=yes",
    NULL,
};

static int check_scalars(const struct ovd_problem *problem, struct error *err)
{
    double offset = problem->scalars[RMS_NORM_WEIGHT_OFFSET].value;
    double rounds = problem->scalars[RMS_NORM_ROUND_BEFORE_WEIGHT].value;

    if (!isfinite(offset))
        return error_set(err, ERR_INVALID, "scalar 'weight_offset' is %g: expected a finite number",
                         offset);
    if (offset != 0 && !problem->operands[RMS_NORM_WEIGHT].dtype)
        return error_set(err, ERR_INVALID,
                         "scalar 'weight_offset' is %g: expected 0, as there is no weight", offset);
    if (rounds != 0 && rounds != 1)
        return error_set(err, ERR_INVALID, "scalar 'round_before_weight' is %g: expected 0 or 1",
                         rounds);
    return 0;
}

/* Checks the weight or the bias. */
static int check_row(const struct ovd_operand *row, const struct ovd_operand *x, struct error *err)
{
    if (row->dtype && ((row->dtype != x->dtype && row->dtype != OVD_F32) || row->layout.rank != 1 ||
                       row->layout.size[0] != ovd_columns(&x->layout)))
        return call_mismatch(row, x, "one row of x, in its dtype or f32", err);
    return 0;
}

static int check_residuals(const struct ovd_operand *operands, struct error *err)
{
    const struct ovd_operand *x = &operands[RMS_NORM_X];
    const struct ovd_operand *pair[] = {&operands[RMS_NORM_RESIDUAL],
                                        &operands[RMS_NORM_RESIDUAL_OUT]};

    for (int i = 0; i < 2; i++) {
        if (!pair[i]->dtype)
            continue;
        if (pair[i]->dtype != x->dtype || !layout_same_sizes(&pair[i]->layout, &x->layout))
            return call_mismatch(pair[i], x, "x's dtype and sizes", err);
        if (!pair[!i]->dtype)
            return error_set(err, ERR_INVALID, "tensor '%s' is missing: it goes with '%s'",
                             pair[!i]->name, pair[i]->name);
    }
    return 0;
}

static int check(const struct ovd_problem *problem, struct error *err)
{
    const struct ovd_operand *x = &problem->operands[RMS_NORM_X];
    const struct ovd_operand *y = &problem->operands[RMS_NORM_Y];
    const struct ovd_operand *rstd = &problem->operands[RMS_NORM_RSTD];
    struct ovd_layout kept = x->layout, dropped = x->layout;

    if ((y->dtype != x->dtype && y->dtype != OVD_F32) || !layout_same_sizes(&y->layout, &x->layout))
        return call_mismatch(y, x, "x's sizes, in its dtype or f32", err);
    if (check_row(&problem->operands[RMS_NORM_WEIGHT], x, err) ||
        check_row(&problem->operands[RMS_NORM_BIAS], x, err) ||
        check_residuals(problem->operands, err))
        return ERR_INVALID;

    kept.size[kept.rank - 1] = 1;
    dropped.rank--;
    if (rstd->dtype && (rstd->dtype != OVD_F32 || !(layout_same_sizes(&rstd->layout, &kept) ||
                                                    layout_same_sizes(&rstd->layout, &dropped))))
        return call_mismatch(rstd, x, "f32, with x's last size left out or 1", err);
    return check_scalars(problem, err);
}

/*
 * The `in_place` attribute. Each combination has its own value, so that a proof or a denial of one
 * does not cover another.
 */
static int64_t replaced(const struct ovd_operand *operands)
{
    const struct ovd_operand *residual_out = &operands[RMS_NORM_RESIDUAL_OUT];

    if (!operands[RMS_NORM_Y].in_place)
        return residual_out->in_place ? REPLACES_RESIDUAL : REPLACES_NONE;
    return residual_out->dtype && !residual_out->in_place ? REPLACES_X : REPLACES_ALL;
}

static void describe(const struct ovd_problem *problem, int64_t *values)
{
    const struct ovd_operand *x = &problem->operands[RMS_NORM_X];
    struct row_layout rows = row_layout_of(problem, RMS_NORM_RSTD);

    values[M] = ovd_rows(&x->layout);
    values[N] = ovd_columns(&x->layout);
    values[DTYPE] = x->dtype - OVD_F32;
    values[WEIGHT] = problem->operands[RMS_NORM_WEIGHT].dtype;
    values[RSTD] = problem->operands[RMS_NORM_RSTD].dtype != 0;
    values[OUT_DTYPE] = problem->operands[RMS_NORM_Y].dtype - OVD_F32;
    values[WEIGHT_OFFSET] = problem->scalars[RMS_NORM_WEIGHT_OFFSET].value != 0;
    values[ROUND_BEFORE_WEIGHT] = problem->scalars[RMS_NORM_ROUND_BEFORE_WEIGHT].value != 0;
    values[BIAS] = problem->operands[RMS_NORM_BIAS].dtype;
    values[RESIDUAL] = problem->operands[RMS_NORM_RESIDUAL].dtype != 0;
    values[IN_PLACE] = replaced(problem->operands);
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
    long long leading = problem->operands[RMS_NORM_X].layout.rank - 1;

    return operand == RMS_NORM_WEIGHT || operand == RMS_NORM_BIAS ? 0 : (1U << leading) - 1;
}

static void add_outputs(const int64_t *values, struct call *call)
{
    struct ovd_operand *operands = call->problem.operands;
    const struct ovd_layout *x = &operands[RMS_NORM_X].layout;
    struct ovd_parameter *scalars = call->problem.scalars;

    /* A key that gave the offset as a number has set it already. */
    if (values[WEIGHT_OFFSET] == 1 && scalars[RMS_NORM_WEIGHT_OFFSET].value == 0)
        scalars[RMS_NORM_WEIGHT_OFFSET].value = 1;
    scalars[RMS_NORM_ROUND_BEFORE_WEIGHT].value = values[ROUND_BEFORE_WEIGHT] == 1;

    operands[RMS_NORM_Y].dtype = values[OUT_DTYPE] == SHAPE_ANY
                                     ? operands[RMS_NORM_X].dtype
                                     : (int32_t)values[OUT_DTYPE] + OVD_F32;
    operands[RMS_NORM_Y].layout = layout_contiguous(x->rank, x->size);
    if (values[IN_PLACE] == REPLACES_ALL || values[IN_PLACE] == REPLACES_X)
        call_put_in_place(call, RMS_NORM_Y);
    if (operands[RMS_NORM_RESIDUAL].dtype) {
        operands[RMS_NORM_RESIDUAL_OUT].dtype = operands[RMS_NORM_X].dtype;
        operands[RMS_NORM_RESIDUAL_OUT].layout = layout_contiguous(x->rank, x->size);
        if (values[IN_PLACE] == REPLACES_ALL || values[IN_PLACE] == REPLACES_RESIDUAL)
            call_put_in_place(call, RMS_NORM_RESIDUAL_OUT);
    }
    if (!values[RSTD])
        return;
    operands[RMS_NORM_RSTD].dtype = OVD_F32;
    operands[RMS_NORM_RSTD].layout = x->rank > 1 ? layout_contiguous(x->rank - 1, x->size)
                                                 : layout_contiguous(1, (long long[]){1});
}

static int example(const int64_t *values, struct call *call, struct error *err)
{
    struct ovd_operand *operands = call->problem.operands, *x = &operands[RMS_NORM_X];
    long long sizes[] = {values[M], values[N]};

    x->dtype = (int32_t)values[DTYPE] + OVD_F32;
    if (call_misalign(call, RMS_NORM_X, "align", values[ALIGN], err))
        return ERR_INVALID;

    x->layout = layout_contiguous(2, sizes);
    row_layout_spread(&x->layout, values[LAYOUT]);

    if (values[WEIGHT]) {
        operands[RMS_NORM_WEIGHT].dtype = (int32_t)values[WEIGHT];
        operands[RMS_NORM_WEIGHT].layout = layout_contiguous(1, &sizes[1]);
    }
    if (values[BIAS]) {
        operands[RMS_NORM_BIAS].dtype = (int32_t)values[BIAS];
        operands[RMS_NORM_BIAS].layout = layout_contiguous(1, &sizes[1]);
    }
    if (values[RESIDUAL]) {
        operands[RMS_NORM_RESIDUAL].dtype = x->dtype;
        operands[RMS_NORM_RESIDUAL].layout = layout_contiguous(2, sizes);
    } else if (values[IN_PLACE] == REPLACES_RESIDUAL) {
        return error_set(err, ERR_INVALID, "in_place: 'residual' needs residual=yes");
    }
    add_outputs(values, call);
    return 0;
}

const struct op rms_norm_op = {
    .name = "rms_norm",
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
    .generate = rms_norm_generate,
    .round_count = filler_round_count,
    .verify = rms_norm_verify,
    .noise = rms_norm_noise,
    .reference[BACKEND_HOST] = {rms_norm_plan_host, .host_kernel = rms_norm_host_reference},
#if OVD_HAVE_CUDA
    .reference[BACKEND_CUDA] = {rms_norm_plan_cuda, .cuda_image = rms_norm_cuda_image},
#endif
};
