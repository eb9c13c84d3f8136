/* prenorm_gemm on the CPU, in fp64. */
#include "kernels/ops/prenorm_gemm/exact.h"
#include "ovd_half.h"

static struct prenorm_tensor tensor_of(const union ovd_arg *args, int64_t operand)
{
    return (struct prenorm_tensor){args[2 * operand].pointer, args[2 * operand + 1].layout};
}

void prenorm_gemm_host_reference(const union ovd_arg *args)
{
    struct prenorm_tensor a = tensor_of(args, PRENORM_A), b = tensor_of(args, PRENORM_B);
    struct prenorm_tensor out = tensor_of(args, PRENORM_OUT);
    struct prenorm_tensor sqr_sum = tensor_of(args, PRENORM_SQR_SUM);
    const union ovd_arg *rows = args + PRENORM_ROWS_SLOT;
    int64_t n = b.layout->size[0];
    double sums[PRENORM_TILE];

    for (int64_t row = rows[0].integer; row < rows[1].integer; row++) {
        ovd_store(OVD_F32, sqr_sum.data, prenorm_at(sqr_sum, row, 0),
                  (float)prenorm_exact_squares(a, row));
        for (int64_t column = 0; column < n; column += PRENORM_TILE) {
            struct prenorm_tile tile = prenorm_tile_at(row, column, n);

            prenorm_exact_products(a, b, tile, sums);
            for (int64_t j = 0; j < tile.count; j++)
                ovd_store(OVD_F32, out.data, prenorm_at(out, row, column + j), (float)sums[j]);
        }
    }
}
