/* Computes prenorm_gemm's sums in fp64, for the host reference and for the check. */
#pragma once

#include <stdint.h>

#include "kernels/ops/prenorm_gemm/prenorm_gemm.h"

#define PRENORM_TILE 64

struct prenorm_tensor {
    void *data;
    const struct ovd_layout *layout;
};

/* Up to PRENORM_TILE adjacent elements in one row of out. */
struct prenorm_tile {
    int64_t row, column, count;
};

/* An element's offset. For a vector, pass 0 as the column. */
static inline int64_t prenorm_at(struct prenorm_tensor tensor, int64_t row, int64_t column)
{
    return row * tensor.layout->stride[0] + column * tensor.layout->stride[1];
}

/* The tile that starts at `column` in a row of `n`. */
static inline struct prenorm_tile prenorm_tile_at(int64_t row, int64_t column, int64_t n)
{
    return (struct prenorm_tile){row, column,
                                 n - column < PRENORM_TILE ? n - column : PRENORM_TILE};
}

void prenorm_exact_products(struct prenorm_tensor a, struct prenorm_tensor b,
                            struct prenorm_tile tile, double *sums);
double prenorm_exact_squares(struct prenorm_tensor a, int64_t row);
