/* Every form of grouped_gemm as a list of ordinary matrix products. For C and for CUDA. */
#pragma once

#include <ovd_override.h>

#ifdef __CUDACC__
#define INLINE __device__ inline
#else
#define INLINE static inline
#endif

/* What `offs` divides among the groups. The last two forms give each group its own matrices. */
enum form { FORM_M, FORM_K, FORM_N, FORM_BATCHED, FORM_MASKED };

struct sizes {
    long long groups, m, n, k;
};

/* out[rows, columns] = a[rows, depth] x b[depth, columns]. No range includes its end. */
struct product {
    long long group, row, row_end, column, column_end, depth, depth_end;
};

/* Strides are in elements. A tensor of two dimensions is shared by the groups. */
struct strides {
    long long group, row, column;
};

INLINE struct strides strides_of(const struct ovd_layout *layout)
{
    struct strides shared = {0, layout->stride[0], layout->stride[1]};
    struct strides own = {layout->stride[0], layout->stride[1], layout->stride[2]};

    return layout->rank == 3 ? own : shared;
}

INLINE long long offset_of(struct strides strides, long long group, long long row, long long column)
{
    return group * strides.group + row * strides.row + column * strides.column;
}

INLINE long long clamp(long long value, long long low, long long high)
{
    return value < low ? low : value > high ? high : value;
}

/* In forms m and n, what lies past the last offset is one more product: with no depth, so zeros. */
INLINE long long product_count(int form, struct sizes sizes)
{
    return sizes.groups + (form == FORM_M || form == FORM_N);
}

/*
 * Call this for each product in order. *cursor starts at 0, and holds where the last group ended.
 * `bounds` is offs or counts, whose values nothing has checked.
 */
INLINE struct product next_product(int form, struct sizes sizes, const int *bounds, long long group,
                                   long long *cursor)
{
    struct product product = {group, 0, sizes.m, 0, sizes.n, 0, sizes.k};
    long long first = *cursor, end = form == FORM_M ? sizes.m : form == FORM_N ? sizes.n : sizes.k;

    if (group == sizes.groups)
        product.group = product.depth_end = 0;
    else if (form == FORM_MASKED)
        product.row_end = clamp(bounds[group], 0, sizes.m);
    else if (form != FORM_BATCHED)
        end = *cursor = clamp(bounds[group], first, end);

    if (form == FORM_M)
        product.row = first, product.row_end = end;
    if (form == FORM_N)
        product.column = first, product.column_end = end;
    if (form == FORM_K)
        product.depth = first, product.depth_end = end;
    return product;
}
