#include "kernels/ops/grouped_gemm/freivalds.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/check/random.h"
#include "kernels/contract/dtype.h"
#include "ovd_half.h"

/* A multiple of the tolerance. Rounding to bf16 then flags about one correct row in a million. */
#define THRESHOLD 2

struct block {
    int dtype;
    const void *data;
    struct gemm_strides strides;
    long long group;
    struct gemm_range rows, columns;
    /* For a block of a scaled a or b: exact_scale_a or exact_scale_b, and its first argument. */
    double (*scale)(const struct exact_inputs *, int64_t group, int64_t row, int64_t column);
    const struct exact_inputs *inputs;
};

struct projection {
    double sum, squares;
};

/*
 * Multiplies the block by the vector of weights[j].sum, and adds that to result[i].sum. It reads
 * the block in order of address.
 */
static void project(struct block block, const struct projection *weights, struct projection *result)
{
    int64_t rows = gemm_length(block.rows), columns = gemm_length(block.columns);
    int64_t corner = gemm_at(block.strides, block.group, block.rows.first, block.columns.first);
    bool by_rows = block.strides.column <= block.strides.row;

    for (int64_t outer = 0; outer < (by_rows ? rows : columns); outer++) {
        for (int64_t inner = 0; inner < (by_rows ? columns : rows); inner++) {
            int64_t i = by_rows ? outer : inner, j = by_rows ? inner : outer;
            double value =
                ovd_load(block.dtype, block.data, corner + gemm_at(block.strides, 0, i, j));
            if (block.scale)
                value *= block.scale(block.inputs, block.group, block.rows.first + i,
                                     block.columns.first + j);
            result[i].sum += value * weights[j].sum;
            result[i].squares += value * value;
        }
    }
}

bool *freivalds_suspects(const struct exact_inputs *inputs, const struct freivalds_output *out,
                         const struct gemm_piece *piece)
{
    const struct gemm *gemm = inputs->gemm;
    int64_t rows = gemm_length(piece->rows), columns = gemm_length(piece->columns);
    struct projection *signs =
        calloc((size_t)(columns + 3 * rows + gemm_length(piece->depth)) + 1, sizeof *signs);
    bool *suspects = signs ? calloc((size_t)rows + 1, sizeof *suspects) : NULL;

    if (!suspects) {
        free(signs);
        return NULL;
    }
    for (int64_t j = 0; j < columns; j++)
        signs[j].sum = copysign(1, random_uniform((uint64_t)piece->group + 1, (uint64_t)j));

    struct projection *got = signs + columns, *old = got + rows, *ab = old + rows, *b = ab + rows;
    struct block result = {out->dtype,   out->now,    gemm->out,
                           piece->group, piece->rows, piece->columns};
    project(result, signs, got);
    result.data = out->before;
    if (out->before)
        project(result, signs, old);
    project((struct block){inputs->dtype, inputs->b, gemm->b, piece->group, piece->depth,
                           piece->columns, gemm->scaling ? exact_scale_b : NULL, inputs},
            signs, b);
    project((struct block){inputs->dtype, inputs->a, gemm->a, piece->group, piece->rows,
                           piece->depth, gemm->scaling ? exact_scale_a : NULL, inputs},
            b, ab);

    for (int64_t i = 0; i < rows; i++) {
        double expected = ab[i].sum + old[i].sum;
        double allowed = THRESHOLD * dtype_tolerance(inputs->dtype) * sqrt(got[i].squares) +
                         THRESHOLD * dtype_floor(out->dtype) * sqrt((double)columns);

        if (isfinite(expected) && isfinite(got[i].sum))
            suspects[i] = fabs(got[i].sum - expected) > allowed;
        else
            suspects[i] = isfinite(expected) || isfinite(got[i].sum);
    }
    free(signs);
    return suspects;
}
