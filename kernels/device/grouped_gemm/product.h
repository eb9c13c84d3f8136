/* For the grouped_gemm planners: turns every form into a product whose groups never divide n. */
#pragma once

#include <ovd_override.h>

#include "constants.h"

/* Strides are in elements. For out, mn_stride is along m and k_stride is along n. */
struct matrix {
    const struct ovd_operand *operand;
    int64_t group, mn_stride, k_stride;
};

struct product {
    int grouping;
    int64_t groups, m, n, k;
    struct matrix a, b, out;
    const struct ovd_operand *bounds;
    int scaling;
    struct matrix scale_a, scale_b; /* k_stride is between blocks; 0 with ROW_SCALED */
};

static inline int64_t divide_up(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

static inline struct matrix matrix_of(const struct ovd_operand *operand)
{
    const long long *stride = operand->layout.stride;

    return operand->layout.rank == 3 ? (struct matrix){operand, stride[0], stride[1], stride[2]}
                                     : (struct matrix){operand, 0, stride[0], stride[1]};
}

static inline struct matrix transposed(struct matrix matrix)
{
    return (struct matrix){matrix.operand, matrix.group, matrix.k_stride, matrix.mn_stride};
}

/* The equivalent product out^T = b^T * a^T. */
static inline struct product transposed_product(struct product p)
{
    return (struct product){p.grouping,        p.groups, p.n,       p.m,       p.k,      p.b, p.a,
                            transposed(p.out), p.bounds, p.scaling, p.scale_b, p.scale_a};
}

/*
 * Scales of rank 1 are shared by the groups, except that with GROUPED_K each has `width` of them.
 */
static inline struct matrix row_scales(const struct ovd_operand *operand, int grouping,
                                       int64_t width)
{
    const long long *stride = operand->layout.stride;

    if (operand->layout.rank == 2)
        return (struct matrix){operand, stride[0], stride[1], 0};
    return (struct matrix){operand, grouping == GROUPED_K ? width * stride[0] : 0, stride[0], 0};
}

static inline void find_scales(const struct ovd_problem *problem, struct product *p)
{
    const struct ovd_operand *a = ovd_operand(problem, "scale_a");
    const struct ovd_operand *b = ovd_operand(problem, "scale_b");

    if (!a)
        return;
    if (a->layout.rank == p->a.operand->layout.rank) {
        p->scaling = BLOCK_SCALED;
        p->scale_a = matrix_of(a);
        p->scale_b = transposed(matrix_of(b));
    } else {
        p->scaling = ROW_SCALED;
        p->scale_a = row_scales(a, p->grouping, p->m);
        p->scale_b = row_scales(b, p->grouping, p->n);
    }
}

static inline struct product product_of(const struct ovd_problem *problem)
{
    const struct ovd_operand *a = ovd_operand(problem, "a"), *b = ovd_operand(problem, "b");
    const struct ovd_operand *counts = ovd_operand(problem, "counts");
    const struct ovd_operand *bounds = counts ? counts : ovd_operand(problem, "offs");
    struct product p = {
        !bounds                            ? BATCHED
        : counts                           ? MASKED
        : a->layout.rank == b->layout.rank ? GROUPED_K
                                           : GROUPED_M,
        (bounds ? bounds : a)->layout.size[0],
        a->layout.size[a->layout.rank - 2],
        ovd_columns(&b->layout),
        ovd_columns(&a->layout),
        matrix_of(a),
        transposed(matrix_of(b)),
        matrix_of(ovd_operand(problem, "out")),
        bounds,
        .scaling = UNSCALED,
    };

    find_scales(problem, &p);
    return a->layout.rank > b->layout.rank ? transposed_product(p) : p;
}

/*
 * Whether k is the contiguous dimension. One of size 1 has stride 0, and may count as contiguous.
 */
static inline int is_k_major(struct matrix matrix, int64_t width, int64_t k)
{
    if (matrix.k_stride == 1 || matrix.mn_stride == 1)
        return matrix.k_stride == 1;
    return k == 1 || (width != 1 && matrix.k_stride < matrix.mn_stride);
}

static inline int is_aligned(struct matrix matrix, int64_t width, int64_t k)
{
    int k_major = is_k_major(matrix, width, k);
    int dense = k_major ? matrix.k_stride == 1 || k == 1 : matrix.mn_stride == 1 || width == 1;
    int64_t strides = matrix.group | (k_major ? matrix.mn_stride : matrix.k_stride);

    return dense && matrix.operand->align >= 16 &&
           strides * ovd_dtype_bytes(matrix.operand->dtype) % 16 == 0;
}

/* An upper bound on the M tiles (rows of output tiles) in all groups, whatever their sizes. */
static inline int64_t max_m_tiles(const struct product *p, int64_t tile_rows)
{
    int64_t m_tiles = divide_up(p->m, tile_rows);

    return p->grouping == GROUPED_M ? m_tiles + 2 * p->groups : m_tiles * p->groups;
}

static inline void define_product(struct ovd_plan *plan, const struct ovd_problem *problem,
                                  const struct product *p)
{
    ovd_define(plan, "DTYPE", p->a.operand->dtype);
    ovd_define(plan, "OUT_DTYPE", p->out.operand->dtype);
    ovd_define(plan, "ACCUMULATE", ovd_scalar(problem, "accumulate") != 0);
    ovd_define(plan, "GROUPING", p->grouping);
    ovd_define(plan, "SCALING", p->scaling);
    ovd_define(plan, "A_K_MAJOR", is_k_major(p->a, p->m, p->k));
    ovd_define(plan, "B_K_MAJOR", is_k_major(p->b, p->n, p->k));
}

static inline void pass_matrix(struct ovd_launch *launch, struct matrix matrix)
{
    ovd_pass_tensor(launch, matrix.operand);
    ovd_pass_integer(launch, matrix.group);
    ovd_pass_integer(launch, matrix.mn_stride);
    ovd_pass_integer(launch, matrix.k_stride);
}

/* Passes the fields of Groups, in groups.cuh. */
static inline void pass_groups(struct ovd_launch *launch, const struct product *p)
{
    ovd_pass_tensor(launch, p->bounds);
    ovd_pass_integer(launch, p->bounds ? p->bounds->layout.stride[0] : 0);
    ovd_pass_integer(launch, p->groups);
    ovd_pass_integer(launch, p->m);
    ovd_pass_integer(launch, p->n);
    ovd_pass_integer(launch, p->k);
}
