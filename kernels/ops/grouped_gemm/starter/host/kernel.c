/*
 * Each group's product, a tile of out at a time, for any strides. The planner defines FORM, DTYPE,
 * OUT_DTYPE and ACCUMULATE.
 */
#include <ovd_half.h>

#include "groups.h"

#define TILE 64

ovd_host_kernel grouped_gemm;

struct tensor {
    void *data;
    struct strides strides;
};

/* The tile whose first element is at `row` and `column`. It may be cut short by the group's end. */
static void do_tile(struct tensor a, struct tensor b, struct tensor out, struct product p,
                    int64_t row, int64_t column)
{
    int64_t rows = clamp(p.row_end - row, 0, TILE), columns = clamp(p.column_end - column, 0, TILE);
    double sums[TILE][TILE], b_row[TILE] = {0};

    memset(sums, 0, (size_t)rows * sizeof *sums);
    for (int64_t k = p.depth; k < p.depth_end; k++) {
        for (int64_t j = 0; j < columns; j++)
            b_row[j] = ovd_load(DTYPE, b.data, offset_of(b.strides, p.group, k, column + j));
        for (int64_t i = 0; i < rows; i++) {
            double value = ovd_load(DTYPE, a.data, offset_of(a.strides, p.group, row + i, k));
            /* A constant length and no strides, so the compiler vectorises it. */
            for (int j = 0; j < TILE; j++)
                sums[i][j] += value * b_row[j];
        }
    }
    for (int64_t i = 0; i < rows; i++) {
        for (int64_t j = 0; j < columns; j++) {
            int64_t at = offset_of(out.strides, p.group, row + i, column + j);
            double old = ACCUMULATE ? ovd_load(OUT_DTYPE, out.data, at) : 0;
            ovd_store(OUT_DTYPE, out.data, at, (float)(old + sums[i][j]));
        }
    }
}

/* The arguments come in the order in which the planner passed them. */
void grouped_gemm(const union ovd_arg *args)
{
    struct tensor a = {args[0].pointer, strides_of(args[4].layout)};
    struct tensor b = {args[1].pointer, strides_of(args[5].layout)};
    struct tensor out = {args[2].pointer, strides_of(args[6].layout)};
    struct sizes sizes = {args[7].integer, args[8].integer, args[9].integer, args[10].integer};
    long long cursor = 0;

    for (int64_t group = 0; group < product_count(FORM, sizes); group++) {
        struct product p = next_product(FORM, sizes, args[3].pointer, group, &cursor);

        if (ACCUMULATE && p.depth == p.depth_end)
            continue;
        for (int64_t row = p.row; row < p.row_end; row += TILE) {
            for (int64_t column = p.column; column < p.column_end; column += TILE)
                do_tile(a, b, out, p, row, column);
        }
    }
}
