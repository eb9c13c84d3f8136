#include "kernels/contract/resize.h"

#include <sys/param.h>

#include "kernels/contract/layout.h"
#include "kernels/contract/shape.h"

int64_t resize_tokens(const struct call *call)
{
    struct shape shape = shape_of(call);

    return shape.values[call->op->token_attr(shape.values)];
}

/* The dimensions of an operand that count tokens and have a size above 1. */
struct token_dims {
    struct ovd_layout layout;
    /* The index of each in the operand's own layout. */
    int place[OVD_MAX_RANK];
    unsigned bits; /* a mask of all that count tokens, whatever their size */
};

static struct token_dims token_dims_of(const struct call *call, int index)
{
    const struct ovd_operand *operand = &call->problem.operands[index];
    unsigned bits = operand->dtype ? call->op->token_dims(&call->problem, index) : 0;
    struct token_dims dims = {.bits = bits};

    for (int d = 0; d < operand->layout.rank; d++) {
        if (bits >> d & 1 && operand->layout.size[d] > 1) {
            dims.place[dims.layout.rank] = d;
            dims.layout.size[dims.layout.rank] = operand->layout.size[d];
            dims.layout.stride[dims.layout.rank++] = operand->layout.stride[d];
        }
    }
    return dims;
}

int64_t resize_step(const struct call *call)
{
    for (int i = 0; i < call->op->operand_count; i++) {
        struct token_dims dims = token_dims_of(call, i);
        if (ovd_collapse(&dims.layout, dims.layout.rank).rank > 1)
            return layout_elements(&dims.layout) / MAX(dims.layout.size[0], 1);
    }
    return 1;
}

/*
 * Sets the size of `dim`, and moves the strides outside it to make room. Each moves by a multiple
 * of `grain` elements. False if a stride would overflow.
 */
static bool stretch(struct ovd_layout *layout, int dim, int64_t size, int64_t grain)
{
    const struct ovd_layout old = *layout;

    layout->size[dim] = size;
    for (int inner = dim, outer; old.stride[dim] && (outer = layout_next_outer(&old, inner)) >= 0;
         inner = outer) {
        int64_t gap = layout_gap(&old, inner, outer);
        int64_t stride = layout->size[inner] * layout->stride[inner] + (gap > 0 ? gap : 0);

        if (stride > LAYOUT_MAX_ELEMENTS / old.size[outer])
            return false;
        layout->stride[outer] = stride + ((old.stride[outer] - stride) % grain + grain) % grain;
    }
    return true;
}

/* A dimension of size 0 or 1 has no stride to keep, so the operand is then made contiguous. */
static bool resize_blocks(struct ovd_layout *layout, int dim, int64_t blocks, int64_t grain)
{
    if (layout->size[dim] > 1)
        return stretch(layout, dim, blocks, grain);
    if (layout->size[dim] != blocks) {
        layout->size[dim] = blocks;
        *layout = layout_contiguous(layout->rank, layout->size);
    }
    return true;
}

static bool resize_operand(const struct call *call, int index, int64_t tokens, bool padded,
                           struct ovd_layout *layout)
{
    struct token_dims dims = token_dims_of(call, index);
    int64_t grain =
        padded ? OVD_MAX_ALIGN / ovd_dtype_bytes(call->problem.operands[index].dtype) : 1;
    int64_t own = resize_tokens(call), last = dims.layout.rank - 1;
    int64_t block = call->op->token_block ? call->op->token_block(&call->problem, index) : 1;

    if (dims.bits && block > 1)
        return resize_blocks(layout, __builtin_ctz(dims.bits), tokens / block, grain);
    if (last < 0)
        return true;

    int64_t inner = resize_step(call);
    if (inner > 1) {
        return stretch(layout, dims.place[0], (tokens + (tokens < own ? inner - 1 : 0)) / inner,
                       grain);
    }
    for (int i = 0; i < last; i++) {
        layout->size[dims.place[i]] = 1;
        layout->stride[dims.place[i]] = 0;
    }
    layout->size[dims.place[last]] = own;
    return stretch(layout, dims.place[last], tokens, grain);
}

static bool differ_only_in_tokens(const struct call *a, const struct call *b)
{
    struct shape first = shape_of(a), second = shape_of(b);
    int attr = a->op->token_attr(first.values);
    bool differ = first.values[attr] != second.values[attr];

    first.values[attr] = second.values[attr];
    return differ && memcmp(first.values, second.values, sizeof first.values) == 0;
}

bool resize_call(const struct call *call, int64_t tokens, struct call *resized)
{
    struct error err;

    /*
     * Try without padding first. Padding keeps the alignment of a stride that depends on the token
     * count, but it adds gaps.
     */
    for (int padded = 0; tokens > 0 && padded < 2; padded++) {
        bool fits = true;

        *resized = *call;
        for (int i = 0; fits && i < call->op->operand_count; i++)
            fits = resize_operand(call, i, tokens, padded, &resized->problem.operands[i].layout);
        if (fits && !call_check(resized, &err) && differ_only_in_tokens(call, resized))
            return true;
    }
    return false;
}
