/* Converts a call of grouped_gemm to its attributes, and attributes to an example call. */
#include "kernels/contract/call.h"
#include "kernels/contract/layout.h"
#include "kernels/ops/grouped_gemm/grouped_gemm.h"
#include "kernels/ops/grouped_gemm/scales.h"

/* A dimension of size 1 has no stride of its own. It counts as stride 1 if the other's is not. */
static int64_t order_of(const struct ovd_layout *layout)
{
    struct gemm_strides strides = gemm_strides_of(layout);

    if (strides.column == 1 || layout_elements(layout) == 0)
        return GEMM_ROW_MAJOR;
    if (strides.row == 1)
        return GEMM_COLUMN_MAJOR;
    if (ovd_columns(layout) == 1)
        return GEMM_ROW_MAJOR;
    return layout->size[layout->rank - 2] == 1 ? GEMM_COLUMN_MAJOR : GEMM_STRIDED;
}

/* The alignment in bytes of each of the operand's rows, or of its columns if it is column-major. */
static int64_t alignment_of(const struct ovd_operand *operand)
{
    struct gemm_strides strides = gemm_strides_of(&operand->layout);
    int64_t step = order_of(&operand->layout) == GEMM_COLUMN_MAJOR ? strides.column : strides.row;
    int64_t addresses = operand->align | (strides.group | step) * ovd_dtype_bytes(operand->dtype);

    return addresses & -addresses;
}

void gemm_describe(const struct ovd_problem *problem, int64_t *values)
{
    const struct ovd_operand *a = &problem->operands[GEMM_A], *b = &problem->operands[GEMM_B];
    const struct ovd_operand *out = &problem->operands[GEMM_OUT];
    int64_t addresses = alignment_of(a) | alignment_of(b);
    struct gemm gemm = gemm_of(problem);

    values[GEMM_ATTR_FORM] = gemm.form;
    values[GEMM_ATTR_GROUPS] = gemm.groups;
    values[GEMM_ATTR_M] = gemm.m;
    values[GEMM_ATTR_N] = gemm.n;
    values[GEMM_ATTR_K] = gemm.k;
    values[GEMM_ATTR_DTYPE] = a->dtype == OVD_E4M3 ? GEMM_DTYPE_E4M3 : a->dtype - OVD_F32;
    values[GEMM_ATTR_SCALING] = gemm.scaling;
    values[GEMM_ATTR_OUT_DTYPE] = out->dtype - OVD_F32;
    values[GEMM_ATTR_ACCUMULATE] = gemm_accumulates(problem);
    values[GEMM_ATTR_A_LAYOUT] = order_of(&a->layout);
    values[GEMM_ATTR_B_LAYOUT] = order_of(&b->layout);
    values[GEMM_ATTR_OUT_LAYOUT] = order_of(&out->layout);
    values[GEMM_ATTR_ALIGN] = addresses & -addresses;
    values[GEMM_ATTR_OUT_ALIGN] = alignment_of(out);
}

static void set_output(const int64_t *values, struct call *call)
{
    struct ovd_operand *out = &call->problem.operands[GEMM_OUT];
    bool accumulate = values[GEMM_ATTR_ACCUMULATE] == 1;
    struct gemm gemm = gemm_of(&call->problem);

    /* Keep out small, so that `check` complains of the groups and not of out's size. */
    if (gemm.groups > GEMM_MAX_GROUPS)
        gemm.groups = 0;
    call->problem.scalars[GEMM_ACCUMULATE].value = accumulate;
    out->layout = gemm_out_layout(&gemm);
    if (values[GEMM_ATTR_OUT_DTYPE] != SHAPE_ANY)
        out->dtype = (int32_t)values[GEMM_ATTR_OUT_DTYPE] + OVD_F32;
    else
        out->dtype = accumulate ? OVD_F32 : gemm_out_dtype(call->problem.operands[GEMM_A].dtype);
}

static void transpose(struct ovd_layout *layout)
{
    if (layout->rank >= 2)
        *layout = layout_transposed(layout);
}

/*
 * The inputs come from a file, which holds only row-major tensors. So a layout of `column` means
 * that the file has the transpose, and the transpose of the block scales too, as checkpoints do.
 */
void gemm_add_outputs(const int64_t *values, struct call *call)
{
    struct ovd_operand *operands = call->problem.operands;
    bool blocks = gemm_of(&call->problem).scaling == GEMM_BLOCK_SCALED;

    for (int i = GEMM_A; i <= GEMM_B; i++) {
        if (values[i == GEMM_A ? GEMM_ATTR_A_LAYOUT : GEMM_ATTR_B_LAYOUT] != GEMM_COLUMN_MAJOR)
            continue;
        transpose(&operands[i].layout);
        if (blocks)
            transpose(&operands[i == GEMM_A ? GEMM_SCALE_A : GEMM_SCALE_B].layout);
    }
    set_output(values, call);
}

/* Sets the strides of an operand that has its sizes, with each row or column padded to `align`. */
static int arrange(struct call *call, int index, int64_t order, const char *key, int64_t align,
                   struct error *err)
{
    struct ovd_operand *operand = &call->problem.operands[index];
    struct ovd_layout *layout = &operand->layout;
    long long inner = layout->rank - 1 - (order == GEMM_COLUMN_MAJOR);
    long long outer = layout->rank - 1 - (order != GEMM_COLUMN_MAJOR);
    int rc = layout_check(layout, err);

    if (rc)
        return error_set(err, rc, "tensor '%s' %s", operand->name, err->message);
    if (call_misalign(call, index, key, align, err))
        return ERR_INVALID;

    long long grain = align / ovd_dtype_bytes(operand->dtype), step = 1 + (order == GEMM_STRIDED);
    layout->stride[inner] = step;
    layout->stride[outer] = (layout->size[inner] * step + grain - 1) / grain * grain;
    if (layout->rank == 3)
        layout->stride[0] = layout->size[outer] * layout->stride[outer];
    return 0;
}

static void set_input(struct call *call, int index, int64_t dtype, bool grouped,
                      const long long sizes[3])
{
    call->problem.operands[index].dtype = (int32_t)dtype;
    call->problem.operands[index].layout = layout_contiguous(2 + grouped, sizes + !grouped);
}

/*
 * Adds the scale tensors. `none` is the attribute's default, so with e4m3 it means the usual
 * scaling for the form.
 */
static int set_scales(int scaling, struct call *call, struct error *err)
{
    struct ovd_operand *operands = call->problem.operands;
    struct gemm gemm = gemm_of(&call->problem);

    if (scaling && operands[GEMM_A].dtype != OVD_E4M3)
        return error_set(err, ERR_INVALID, "scaling: %s needs dtype=e4m3",
                         gemm_scaling_words[scaling]);
    if (scaling == GEMM_BLOCK_SCALED && gemm.form == GEMM_FORM_N)
        return error_set(err, ERR_INVALID, "scaling: form n takes row, and not block");
    /* Too many groups are left for `check` to refuse. */
    if (operands[GEMM_A].dtype != OVD_E4M3 || gemm.groups > GEMM_MAX_GROUPS)
        return 0;
    if (!scaling)
        scaling = gemm.form == GEMM_FORM_N ? GEMM_ROW_SCALED : GEMM_BLOCK_SCALED;
    for (int i = GEMM_SCALE_A; i <= GEMM_SCALE_B; i++) {
        operands[i].dtype = OVD_F32;
        operands[i].layout = gemm_scale_layout(&gemm, scaling, i);
    }
    return 0;
}

int gemm_example(const int64_t *values, struct call *call, struct error *err)
{
    int64_t form = values[GEMM_ATTR_FORM], word = values[GEMM_ATTR_DTYPE];
    int64_t dtype = word == GEMM_DTYPE_E4M3 ? OVD_E4M3 : word + OVD_F32;
    long long groups = values[GEMM_ATTR_GROUPS], k = values[GEMM_ATTR_K];
    int64_t align = values[GEMM_ATTR_ALIGN];

    set_input(call, GEMM_A, dtype, form != GEMM_FORM_M && form != GEMM_FORM_K,
              (long long[]){groups, values[GEMM_ATTR_M], k});
    set_input(call, GEMM_B, dtype, form != GEMM_FORM_N && form != GEMM_FORM_K,
              (long long[]){groups, k, values[GEMM_ATTR_N]});
    if (form != GEMM_FORM_BATCHED) {
        struct ovd_operand *bounds =
            &call->problem.operands[form == GEMM_FORM_MASKED ? GEMM_COUNTS : GEMM_OFFS];
        bounds->dtype = OVD_I32;
        bounds->layout = layout_contiguous(1, &groups);
    }
    set_output(values, call);

    int rc = arrange(call, GEMM_A, values[GEMM_ATTR_A_LAYOUT], "align", align, err);
    if (!rc)
        rc = arrange(call, GEMM_B, values[GEMM_ATTR_B_LAYOUT], "align", align, err);
    if (!rc)
        rc = arrange(call, GEMM_OUT, values[GEMM_ATTR_OUT_LAYOUT], "out_align",
                     values[GEMM_ATTR_OUT_ALIGN], err);
    return rc ? rc : set_scales((int)values[GEMM_ATTR_SCALING], call, err);
}
