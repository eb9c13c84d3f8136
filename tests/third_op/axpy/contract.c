/* axpy's operands and attributes, and the way between a call and its shape. */
#include "axpy.h"
#include "base/array.h"
#include "kernels/check/random.h"
#include "kernels/contract/call.h"
#include "kernels/contract/dtype.h"
#include "kernels/contract/layout.h"

enum { N, DTYPE, LAYOUT };
enum { CONTIGUOUS, STRIDED };

static const struct op_operand OPERANDS[] = {
    [AXPY_X] = {"x", DTYPE_FLOATS},
    [AXPY_Y] = {"y", DTYPE_FLOATS, .output = true},
};

static const struct op_scalar SCALARS[] = {[AXPY_ALPHA] = {"alpha", 1}};

static const char *const LAYOUTS[] = {"contiguous", "strided", NULL};

static const struct op_attr ATTRS[] = {
    [N] = {"n", "4096", "elements"},
    [DTYPE] = {"dtype", "f32", "the dtype of x and y", OP_FLOAT_WORDS},
    [LAYOUT] = {"layout", "contiguous", "whether x and y both have a stride of 1", LAYOUTS},
};

static const char *const SAMPLE_SHAPES[] = {"n=4096", "n=1001 dtype=bf16 layout=strided", NULL};

static int check(const struct ovd_problem *problem, struct error *err)
{
    const struct ovd_operand *x = &problem->operands[AXPY_X], *y = &problem->operands[AXPY_Y];

    if (x->layout.rank != 1 || y->dtype != x->dtype || !layout_same_sizes(&y->layout, &x->layout))
        return call_mismatch(y, x, "two vectors of the same dtype and size", err);
    return 0;
}

/* y is read, so the daemon must put it back before a retry. */
static bool updates(const struct ovd_problem *problem, int output)
{
    (void)problem;
    return output == AXPY_Y;
}

static void describe(const struct ovd_problem *problem, int64_t *values)
{
    const struct ovd_operand *x = &problem->operands[AXPY_X], *y = &problem->operands[AXPY_Y];
    bool unit_strides = x->layout.stride[0] == 1 && y->layout.stride[0] == 1;

    values[N] = x->layout.size[0];
    values[DTYPE] = x->dtype - OVD_F32;
    /* With under two elements, a checked tensor has a stride of 0. */
    values[LAYOUT] = unit_strides || values[N] < 2 ? CONTIGUOUS : STRIDED;
}

static int token_attr(const int64_t *values)
{
    (void)values;
    return N;
}

static unsigned token_dims(const struct ovd_problem *problem, int operand)
{
    (void)problem, (void)operand;
    return 1;
}

static void add_outputs(const int64_t *values, struct call *call)
{
    struct ovd_operand *x = &call->problem.operands[AXPY_X], *y = &call->problem.operands[AXPY_Y];

    (void)values;
    y->dtype = x->dtype;
    y->layout = layout_contiguous(x->layout.rank, x->layout.size);
}

static int example(const int64_t *values, struct call *call, struct error *err)
{
    struct ovd_operand *x = &call->problem.operands[AXPY_X], *y = &call->problem.operands[AXPY_Y];

    (void)err;
    x->dtype = (int32_t)values[DTYPE] + OVD_F32;
    x->layout = layout_contiguous(1, (long long[]){values[N]});
    add_outputs(values, call);
    /* The strides differ, so that a kernel which mixes them up cannot pass. */
    if (values[LAYOUT] == STRIDED) {
        x->layout.stride[0] = 2;
        y->layout.stride[0] = 3;
    }
    return 0;
}

static void generate(const struct ovd_problem *problem, const struct filler *filler, uint64_t seed)
{
    struct random_range range = {.centre = 0, .radius = 1, .spread = 1, .extreme = 256};

    random_fill(filler, &problem->operands[AXPY_X], seed, range);
    random_fill(filler, &problem->operands[AXPY_Y], seed, range);
}

const struct op axpy_op = {
    .name = "axpy",
    .operands = OPERANDS,
    .operand_count = ARRAY_COUNT(OPERANDS),
    .scalars = SCALARS,
    .scalar_count = ARRAY_COUNT(SCALARS),
    .attrs = ATTRS,
    .attr_count = ARRAY_COUNT(ATTRS),
    .sample_shapes = {SAMPLE_SHAPES, SAMPLE_SHAPES},
    .check = check,
    .updates = updates,
    .describe = describe,
    .token_attr = token_attr,
    .token_dims = token_dims,
    .example = example,
    .add_outputs = add_outputs,
    .generate = generate,
    .round_count = filler_round_count,
    .verify = axpy_verify,
    .reference[BACKEND_HOST] = {axpy_plan, .host_kernel = axpy_host_reference},
#if OVD_HAVE_CUDA
    .reference[BACKEND_CUDA] = {axpy_plan, .cuda_image = axpy_cuda_image},
#endif
};
