/*
 * Every form of grouped_gemm as a list of pieces, each one ordinary matrix product over a range of
 * rows, columns and depth. For C and for CUDA.
 */
#pragma once

#include "kernels/contract/portable.h"

/* The threads in a block of the CUDA reference, which its plan must know too. */
#define GEMM_CUDA_THREADS 256

/*
 * In block scaling, this many terms along the depth share a scale. So do this many columns of b,
 * except in form k.
 */
#define GEMM_SCALE_BLOCK 128

enum gemm_scaling { GEMM_UNSCALED, GEMM_ROW_SCALED, GEMM_BLOCK_SCALED };
enum gemm_form { GEMM_FORM_M, GEMM_FORM_K, GEMM_FORM_N, GEMM_FORM_BATCHED, GEMM_FORM_MASKED };

/* In elements. All groups share a tensor of two dimensions, so its `group` is 0. */
struct gemm_strides {
    long long group, row, column;
};

struct gemm {
    int form, scaling;
    long long groups, m, n, k;
    struct gemm_strides a, b, out;
    struct gemm_strides scale_a, scale_b; /* the stride along the depth is per block, or 0 */
    long long bounds_stride;
};

struct gemm_range {
    long long first, end;
};

struct gemm_piece {
    long long group;
    struct gemm_range rows, columns, depth;
};

PORTABLE struct gemm_strides gemm_strides_of(const struct ovd_layout *layout)
{
    struct gemm_strides flat = {0, layout->stride[0], layout->stride[1]};
    struct gemm_strides grouped = {layout->stride[0], layout->stride[1], layout->stride[2]};

    return layout->rank == 3 ? grouped : flat;
}

/* `bounds` is the layout of offs or counts, and all zero if there is neither. */
PORTABLE struct gemm gemm_from_layouts(int form, const struct ovd_layout *a,
                                       const struct ovd_layout *b, const struct ovd_layout *out,
                                       const struct ovd_layout *bounds)
{
    struct gemm gemm = {form, GEMM_UNSCALED};

    gemm.groups = bounds->rank ? bounds->size[0] : a->size[0];
    gemm.m = a->rank == 3 ? a->size[1] : a->size[0];
    gemm.k = a->rank == 3 ? a->size[2] : a->size[1];
    gemm.n = b->rank == 3 ? b->size[2] : b->size[1];
    gemm.a = gemm_strides_of(a);
    gemm.b = gemm_strides_of(b);
    gemm.out = gemm_strides_of(out);
    gemm.bounds_stride = bounds->stride[0];
    return gemm;
}

PORTABLE long long gemm_at(struct gemm_strides strides, long long group, long long row,
                           long long column)
{
    return group * strides.group + row * strides.row + column * strides.column;
}

/*
 * The strides of row scales. If they have one dimension, the groups share them, except in form k,
 * where each group has the next `width` of them.
 */
PORTABLE struct gemm_strides gemm_row_scale_strides(int form, const struct ovd_layout *layout,
                                                    long long width)
{
    /* Avoid an overflow: in an unchecked call, the width may far exceed the number of scales. */
    long long each = form == GEMM_FORM_K && width < layout->size[0] ? width : 0;
    struct gemm_strides flat = {each * layout->stride[0], layout->stride[0], 0};
    struct gemm_strides grouped = {layout->stride[0], layout->stride[1], 0};

    return layout->rank == 2 ? grouped : flat;
}

PORTABLE void gemm_set_scales(struct gemm *gemm, const struct ovd_layout *a,
                              const struct ovd_layout *scale_a, const struct ovd_layout *scale_b)
{
    if (scale_a->rank == a->rank) {
        gemm->scaling = GEMM_BLOCK_SCALED;
        gemm->scale_a = gemm_strides_of(scale_a);
        gemm->scale_b = gemm_strides_of(scale_b);
        return;
    }

    struct gemm_strides by_column = gemm_row_scale_strides(gemm->form, scale_b, gemm->n);
    struct gemm_strides of_b = {by_column.group, 0, by_column.row};
    gemm->scaling = GEMM_ROW_SCALED;
    gemm->scale_a = gemm_row_scale_strides(gemm->form, scale_a, gemm->m);
    gemm->scale_b = of_b;
}

/* The offset of the scale of an element of a. */
PORTABLE long long gemm_scale_a_at(const struct gemm *gemm, long long group, long long row,
                                   long long depth)
{
    return gemm_at(gemm->scale_a, group, row, depth / GEMM_SCALE_BLOCK);
}

PORTABLE long long gemm_scale_b_at(const struct gemm *gemm, long long group, long long depth,
                                   long long column)
{
    int square = gemm->scaling == GEMM_BLOCK_SCALED && gemm->form != GEMM_FORM_K;

    return gemm_at(gemm->scale_b, group, depth / GEMM_SCALE_BLOCK,
                   square ? column / GEMM_SCALE_BLOCK : column);
}

/* Whether a piece, which must have rows and columns, may have an element in that part of out. */
PORTABLE int gemm_piece_meets(const struct gemm *gemm, const struct gemm_piece *piece,
                              struct offset_range part)
{
    return offset_range_meets(
        part, gemm_at(gemm->out, piece->group, piece->rows.first, piece->columns.first),
        gemm_at(gemm->out, piece->group, piece->rows.end - 1, piece->columns.end - 1));
}

PORTABLE long long gemm_length(struct gemm_range range)
{
    return range.end - range.first;
}

PORTABLE long long gemm_clamp(long long value, long long low, long long high)
{
    return value < low ? low : value > high ? high : value;
}

/* Whether the groups divide one matrix of out between them, instead of having one each. */
PORTABLE int gemm_shares_out(const struct gemm *gemm)
{
    return gemm->form == GEMM_FORM_M || gemm->form == GEMM_FORM_N;
}

/* Forms m and n have one more piece than groups: what lies past the last offset, with no depth. */
PORTABLE long long gemm_piece_count(const struct gemm *gemm)
{
    return gemm->groups + gemm_shares_out(gemm);
}

/* The size of the dimension that offs divides. */
PORTABLE long long gemm_divided_size(const struct gemm *gemm)
{
    return gemm->form == GEMM_FORM_M ? gemm->m : gemm->form == GEMM_FORM_N ? gemm->n : gemm->k;
}

/*
 * Returns piece `index`. Ask for them in order: *cursor starts at 0, and is where the last ended.
 */
PORTABLE struct gemm_piece gemm_next_piece(const struct gemm *gemm, const int *bounds,
                                           long long index, long long *cursor)
{
    struct gemm_piece piece = {index, {0, gemm->m}, {0, gemm->n}, {0, gemm->k}};
    int form = gemm->form;

    if (form == GEMM_FORM_MASKED)
        piece.rows.end = gemm_clamp(bounds[index * gemm->bounds_stride], 0, gemm->m);
    if (form == GEMM_FORM_MASKED || form == GEMM_FORM_BATCHED)
        return piece;

    struct gemm_range share = {*cursor, gemm_divided_size(gemm)};
    if (index < gemm->groups)
        share.end = gemm_clamp(bounds[index * gemm->bounds_stride], share.first, share.end);
    else
        piece.group = piece.depth.end = 0;
    if (form == GEMM_FORM_K && gemm->scaling == GEMM_BLOCK_SCALED)
        share.end -= share.end % GEMM_SCALE_BLOCK;
    *cursor = share.end;
    if (form == GEMM_FORM_M)
        piece.rows = share;
    else if (form == GEMM_FORM_N)
        piece.columns = share;
    else
        piece.depth = share;
    return piece;
}
