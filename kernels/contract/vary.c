#include "kernels/contract/vary.h"

#include <sys/param.h>

#include "kernels/contract/layout.h"
#include "kernels/contract/shape.h"

/* Replaces *call with *varied, if that is another valid call of the same shape. */
static bool adopt(struct call *call, struct call *varied)
{
    struct error ignored;
    bool differs = false;

    if (call_check(varied, &ignored))
        return false;
    for (int i = 0; i < call->op->operand_count; i++)
        differs |= memcmp(&call->problem.operands[i].layout, &varied->problem.operands[i].layout,
                          sizeof(struct ovd_layout)) != 0;
    if (!differs ||
        memcmp(shape_of(call).values, shape_of(varied).values, sizeof(int64_t[OP_MAX_ATTRS])) != 0)
        return false;
    *call = *varied;
    return true;
}

/* An output that is written in place follows its input, and cannot be varied by itself. */
static bool adopt_layout(struct call *call, int index, struct ovd_layout layout)
{
    int output = call_replaced_by(&call->problem, index);
    struct call varied = *call;

    varied.problem.operands[index].layout = layout;
    if (output >= 0)
        varied.problem.operands[output].layout = layout;
    return adopt(call, &varied);
}

static bool has_elements(const struct ovd_operand *operand)
{
    return operand->dtype && layout_elements(&operand->layout);
}

/*
 * If `aligned`, each wider stride is a multiple of OVD_MAX_ALIGN bytes. Otherwise it keeps its own
 * alignment. Strides of 0 stay. Only the innermost `count` gaps are widened, and those outside them
 * are closed.
 */
static bool widen(struct call *call, int index, int count, bool aligned)
{
    const struct ovd_operand *operand = &call->problem.operands[index];
    const struct ovd_layout *old = &operand->layout;
    int64_t grain = OVD_MAX_ALIGN / ovd_dtype_bytes(operand->dtype);
    struct ovd_layout layout = *old;

    for (int dim = layout_next_outer(old, -1), inner = -1; dim >= 0;
         inner = dim, dim = layout_next_outer(old, dim)) {
        int64_t gap = MAX(layout_gap(old, inner, dim), 0);
        int64_t stride = inner < 0 ? 1 : layout.size[inner] * layout.stride[inner];

        if (inner < 0 && !gap)
            continue;
        if (count > 0 && inner < 0 && dim == layout.rank - 1)
            stride += 2 * gap + index + 1;
        else if (count > 0)
            stride +=
                2 * gap + (1 + index + OVD_MAX_OPERANDS * dim) * grain +
                (((aligned ? 0 : old->stride[dim]) - stride - 2 * gap) % grain + grain) % grain;
        count--;
        if (stride > LAYOUT_MAX_ELEMENTS / layout.size[dim])
            return false;
        layout.stride[dim] = stride;
    }
    return adopt_layout(call, index, layout);
}

bool vary_widen(struct call *call, int operand)
{
    return has_elements(&call->problem.operands[operand]) &&
           (widen(call, operand, OVD_MAX_RANK, true) || widen(call, operand, OVD_MAX_RANK, false));
}

bool vary_pad(struct call *call, int operand)
{
    return has_elements(&call->problem.operands[operand]) &&
           (widen(call, operand, 1, true) || widen(call, operand, 1, false));
}

bool vary_pack(struct call *call, int operand)
{
    const struct ovd_operand *tensor = &call->problem.operands[operand];

    return has_elements(tensor) &&
           adopt_layout(call, operand, layout_contiguous(tensor->layout.rank, tensor->layout.size));
}

bool vary_transpose(struct call *call, int operand)
{
    const struct ovd_operand *tensor = &call->problem.operands[operand];
    long long rank = tensor->layout.rank;

    if (!has_elements(tensor) || rank < 2)
        return false;
    if (tensor->layout.stride[rank - 2] < tensor->layout.stride[rank - 1])
        return vary_pack(call, operand);

    struct ovd_layout swapped = layout_transposed(&tensor->layout);
    swapped = layout_contiguous(rank, swapped.size);
    return adopt_layout(call, operand, layout_transposed(&swapped));
}

bool vary_unit_dimension(struct call *call, int operand)
{
    struct ovd_layout layout = call->problem.operands[operand].layout, shorter = layout;

    if (!call->problem.operands[operand].dtype)
        return false;
    shorter.rank--;
    if (ovd_columns(&layout) == 1 && adopt_layout(call, operand, shorter))
        return true;
    if (layout.rank == OVD_MAX_RANK)
        return false;
    layout.size[layout.rank++] = 1;
    return adopt_layout(call, operand, layout);
}

/* False unless the tokens are the first `leading` dimensions, and are evenly spaced. */
static bool split_tokens(struct ovd_layout *layout, int leading, const int64_t *sizes, int count)
{
    const struct ovd_layout old = *layout, tokens = ovd_collapse(&old, leading);
    int64_t stride = tokens.stride[0];

    if (tokens.rank > 1 || old.rank - leading + count > OVD_MAX_RANK)
        return false;
    *layout = (struct ovd_layout){old.rank - leading + count};
    for (int dim = count - 1; dim >= 0; dim--) {
        layout->size[dim] = sizes[dim];
        layout->stride[dim] = stride;
        stride *= sizes[dim];
    }
    for (int dim = leading; dim < old.rank; dim++) {
        layout->size[dim - leading + count] = old.size[dim];
        layout->stride[dim - leading + count] = old.stride[dim];
    }
    return true;
}

bool vary_token_dimensions(struct call *call, const int64_t *sizes, int count)
{
    struct call varied = *call;

    for (int i = 0; i < call->op->operand_count; i++) {
        struct ovd_operand *operand = &varied.problem.operands[i];
        unsigned dims = operand->dtype ? call->op->token_dims(&call->problem, i) : 0;

        if (dims && ((dims & (dims + 1)) ||
                     !split_tokens(&operand->layout, __builtin_popcount(dims), sizes, count)))
            return false;
    }
    return adopt(call, &varied);
}
