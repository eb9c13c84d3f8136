#include "kernels/ops/prenorm_gemm/exact.h"

#include <sys/param.h>

#include "ovd_half.h"

/* How many terms are converted to float at a time. */
#define DEPTH 512

/* Sums that are kept side by side, so that additions need not wait for each other. */
#define LANES 8

static void widen(struct prenorm_tensor a, int64_t row, int64_t first, int64_t count, float *values)
{
    const uint16_t *from = (const uint16_t *)a.data + prenorm_at(a, row, first);
    int64_t stride = a.layout->stride[1];

    for (int64_t i = 0; i < count; i++)
        values[i] = ovd_from_bf16(from[i * stride]);
}

static double dot(const float *dense, const float *strided, int64_t stride, int64_t count)
{
    double lanes[LANES] = {0}, sum = 0;
    int64_t i = 0;

    for (; i + LANES <= count; i += LANES) {
#pragma GCC unroll 8
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane] += (double)dense[i + lane] * strided[(i + lane) * stride];
    }
    for (; i < count; i++)
        sum += (double)dense[i] * strided[i * stride];
    for (int lane = 0; lane < LANES; lane++)
        sum += lanes[lane];
    return sum;
}

void prenorm_exact_products(struct prenorm_tensor a, struct prenorm_tensor b,
                            struct prenorm_tile tile, double *sums)
{
    int64_t k = a.layout->size[1];
    float values[DEPTH];

    memset(sums, 0, (size_t)tile.count * sizeof *sums);
    for (int64_t first = 0; first < k; first += DEPTH) {
        int64_t count = MIN(DEPTH, k - first);

        widen(a, tile.row, first, count, values);
        for (int64_t j = 0; j < tile.count; j++)
            sums[j] += dot(values, (const float *)b.data + prenorm_at(b, tile.column + j, first),
                           b.layout->stride[1], count);
    }
}

double prenorm_exact_squares(struct prenorm_tensor a, int64_t row)
{
    int64_t k = a.layout->size[1];
    float values[DEPTH];
    double sum = 0;

    for (int64_t first = 0; first < k; first += DEPTH) {
        int64_t count = MIN(DEPTH, k - first);

        widen(a, row, first, count, values);
        sum += dot(values, values, 1, count);
    }
    return sum;
}
