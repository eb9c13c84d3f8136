/* A call as the planners see it: every form as a product whose groups never divide n. */
#pragma once

#include <ovd_override.h>

#include "terms.h"

/* `wide` is the stride along m or n, and `deep` that along k. For out, they are along m and n. */
struct matrix {
    const struct ovd_operand *operand;
    int64_t group, wide, deep;
};

struct product {
    int division;
    int64_t groups, m, n, k;
    struct matrix a, b, out;
    const struct ovd_operand *bounds;
    int scaling;
    struct matrix scale_a, scale_b; /* `deep` is from block to block, and 0 with ROW_SCALED */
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
    return (struct matrix){matrix.operand, matrix.group, matrix.deep, matrix.wide};
}

/* The same product, as the transpose of out from those of b and a. */
static inline struct product turned(struct product p)
{
    return (struct product){p.division,        p.groups, p.n,       p.m,       p.k,      p.b, p.a,
                            transposed(p.out), p.bounds, p.scaling, p.scale_b, p.scale_a};
}

/* With one dimension, the groups share the scales, or with BY_DEPTH have `width` each in turn. */
static inline struct matrix row_scales(const struct ovd_operand *operand, int division,
                                       int64_t width)
{
    const long long *stride = operand->layout.stride;

    if (operand->layout.rank == 2)
        return (struct matrix){operand, stride[0], stride[1], 0};
    return (struct matrix){operand, division == BY_DEPTH ? width * stride[0] : 0, stride[0], 0};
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
        p->scale_a = row_scales(a, p->division, p->m);
        p->scale_b = row_scales(b, p->division, p->n);
    }
}

static inline struct product product_of(const struct ovd_problem *problem)
{
    const struct ovd_operand *a = ovd_operand(problem, "a"), *b = ovd_operand(problem, "b");
    const struct ovd_operand *counts = ovd_operand(problem, "counts");
    const struct ovd_operand *bounds = counts ? counts : ovd_operand(problem, "offs");
    struct product p = {
        !bounds                            ? BY_BATCH
        : counts                           ? BY_COUNT
        : a->layout.rank == b->layout.rank ? BY_DEPTH
                                           : BY_ROWS,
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
    return a->layout.rank > b->layout.rank ? turned(p) : p;
}

/* A dimension of size 1 has stride 0, and may count as the one with no gaps. */
static inline int is_deep(struct matrix matrix, int64_t width, int64_t depth)
{
    if (matrix.deep == 1 || matrix.wide == 1)
        return matrix.deep == 1;
    return depth == 1 || (width != 1 && matrix.deep < matrix.wide);
}

static inline int is_aligned(struct matrix matrix, int64_t width, int64_t depth)
{
    int deep = is_deep(matrix, width, depth);
    int dense = deep ? matrix.deep == 1 || depth == 1 : matrix.wide == 1 || width == 1;
    int64_t strides = matrix.group | (deep ? matrix.wide : matrix.deep);

    return dense && matrix.operand->align >= 16 &&
           strides * ovd_dtype_bytes(matrix.operand->dtype) % 16 == 0;
}

/* Rows of tiles, in all groups: no fewer than there are, whatever the groups' sizes. */
static inline int64_t most_strips(const struct product *p, int64_t tile_rows)
{
    int64_t strips = divide_up(p->m, tile_rows);

    return p->division == BY_ROWS ? strips + 2 * p->groups : strips * p->groups;
}

static inline void define_product(struct ovd_plan *plan, const struct ovd_problem *problem,
                                  const struct product *p)
{
    ovd_define(plan, "DTYPE", p->a.operand->dtype);
    ovd_define(plan, "OUT_DTYPE", p->out.operand->dtype);
    ovd_define(plan, "ACCUMULATE", ovd_scalar(problem, "accumulate") != 0);
    ovd_define(plan, "DIVISION", p->division);
    ovd_define(plan, "SCALING", p->scaling);
    ovd_define(plan, "A_DEEP", is_deep(p->a, p->m, p->k));
    ovd_define(plan, "B_DEEP", is_deep(p->b, p->n, p->k));
}

static inline void pass_matrix(struct ovd_launch *launch, struct matrix matrix)
{
    ovd_pass_tensor(launch, matrix.operand);
    ovd_pass_integer(launch, matrix.group);
    ovd_pass_integer(launch, matrix.wide);
    ovd_pass_integer(launch, matrix.deep);
}

/* The fields of groups.cuh's Groups. */
static inline void pass_groups(struct ovd_launch *launch, const struct product *p)
{
    ovd_pass_tensor(launch, p->bounds);
    ovd_pass_integer(launch, p->bounds ? p->bounds->layout.stride[0] : 0);
    ovd_pass_integer(launch, p->groups);
    ovd_pass_integer(launch, p->m);
    ovd_pass_integer(launch, p->n);
    ovd_pass_integer(launch, p->k);
}
