/* Computes one tile of a piece's product in fp64, for the host reference and for the check. */
#pragma once

#include <stdint.h>

#include "kernels/ops/grouped_gemm/pieces.h"

#define EXACT_ROWS 32
#define EXACT_COLUMNS 64

struct exact_inputs {
    const struct gemm *gemm;
    int dtype;
    const void *a, *b;
    const float *scale_a, *scale_b; /* unused if gemm->scaling is GEMM_UNSCALED */
};

/* The scale of an element of a, and of one of b. */
static inline double exact_scale_a(const struct exact_inputs *in, int64_t group, int64_t row,
                                   int64_t depth)
{
    return in->gemm->scaling ? in->scale_a[gemm_scale_a_at(in->gemm, group, row, depth)] : 1;
}

static inline double exact_scale_b(const struct exact_inputs *in, int64_t group, int64_t depth,
                                   int64_t column)
{
    return in->gemm->scaling ? in->scale_b[gemm_scale_b_at(in->gemm, group, depth, column)] : 1;
}

struct exact_tile {
    struct gemm_piece part;
    double sum[EXACT_ROWS][EXACT_COLUMNS];
    /* For bounding the error of an fp32 sum: the largest partial sum, and the terms' sizes. */
    double peak[EXACT_ROWS][EXACT_COLUMNS];
    double a_squares[EXACT_ROWS], b_squares[EXACT_COLUMNS];
};

int64_t exact_tile_count(const struct gemm_piece *piece);

/* The rows and columns of tile number `index`. */
struct gemm_piece exact_tile_part(const struct gemm_piece *piece, int64_t index);

void exact_compute(const struct exact_inputs *inputs, struct gemm_piece part,
                   struct exact_tile *tile);
