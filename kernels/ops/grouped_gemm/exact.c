#include "kernels/ops/grouped_gemm/exact.h"

#include <math.h>

#include "ovd_half.h"

#define DEPTH 64

_Static_assert(GEMM_SCALE_BLOCK % DEPTH == 0, "a step's terms share their scales");

static int64_t count_of(struct gemm_range range, int64_t size)
{
    return (gemm_length(range) + size - 1) / size;
}

static struct gemm_range part_of(struct gemm_range range, int64_t size, int64_t index)
{
    int64_t first = range.first + index * size;

    return (struct gemm_range){first, gemm_clamp(first + size, first, range.end)};
}

int64_t exact_tile_count(const struct gemm_piece *piece)
{
    return count_of(piece->rows, EXACT_ROWS) * count_of(piece->columns, EXACT_COLUMNS);
}

struct gemm_piece exact_tile_part(const struct gemm_piece *piece, int64_t index)
{
    int64_t across = count_of(piece->columns, EXACT_COLUMNS);

    return (struct gemm_piece){piece->group, part_of(piece->rows, EXACT_ROWS, index / across),
                               part_of(piece->columns, EXACT_COLUMNS, index % across),
                               piece->depth};
}

/* Loops over a whole row of the tile have a constant length, so the compiler vectorises them. */
static void add_depth(const struct exact_inputs *in, struct gemm_range depth,
                      struct exact_tile *tile)
{
    const struct gemm_piece *part = &tile->part;
    double b[DEPTH][EXACT_COLUMNS] = {{0}}, b_scales[EXACT_COLUMNS];

    for (int64_t j = 0; j < gemm_length(part->columns); j++)
        b_scales[j] = exact_scale_b(in, part->group, depth.first, part->columns.first + j);
    for (int64_t k = 0; k < gemm_length(depth); k++) {
        for (int64_t j = 0; j < gemm_length(part->columns); j++) {
            b[k][j] = b_scales[j] * ovd_load(in->dtype, in->b,
                                             gemm_at(in->gemm->b, part->group, depth.first + k,
                                                     part->columns.first + j));
            tile->b_squares[j] += b[k][j] * b[k][j];
        }
    }
    for (int64_t i = 0; i < gemm_length(part->rows); i++) {
        double scale = exact_scale_a(in, part->group, part->rows.first + i, depth.first);

        for (int64_t k = 0; k < gemm_length(depth); k++) {
            double a = scale * ovd_load(in->dtype, in->a,
                                        gemm_at(in->gemm->a, part->group, part->rows.first + i,
                                                depth.first + k));
            tile->a_squares[i] += a * a;
            for (int j = 0; j < EXACT_COLUMNS; j++)
                tile->sum[i][j] += a * b[k][j];
        }
        for (int j = 0; j < EXACT_COLUMNS; j++) {
            if (fabs(tile->sum[i][j]) > tile->peak[i][j])
                tile->peak[i][j] = fabs(tile->sum[i][j]);
        }
    }
}

void exact_compute(const struct exact_inputs *inputs, struct gemm_piece part,
                   struct exact_tile *tile)
{
    *tile = (struct exact_tile){.part = part};
    for (int64_t step = 0; step < count_of(part.depth, DEPTH); step++)
        add_depth(inputs, part_of(part.depth, DEPTH, step), tile);
}
