/*
 * rms_norm on the CPU, an element at a time, with sums in fp64. An element is written only after
 * its last reading, so outputs may be in place.
 */
#include <math.h>

#include "kernels/ops/rms_norm/rms_norm.h"

/* The arguments, as reference_plan.c passes them. Each tensor is followed by its layout. */
enum { X = 0, WEIGHT = 2, Y = 4, RSTD = 6 };
enum { DTYPE = 8, WEIGHT_DTYPE, EPS, OUT_DTYPE, OFFSET, ROUNDS };
enum { BIAS = 14, RESIDUAL = 16, RESIDUAL_OUT = 18, BIAS_DTYPE = 20 };

struct rms_norm_row rms_norm_row_of(int dtype, const void *data, const struct ovd_layout *layout,
                                    int64_t row)
{
    long long last = layout->rank - 1;

    if (!dtype || !data)
        return (struct rms_norm_row){0};
    return (struct rms_norm_row){dtype, data, ovd_offset(layout, last, row), layout->stride[last]};
}

static double sum_squares(const struct rms_norm_row *x, const struct rms_norm_row *residual,
                          int64_t n)
{
    double squares = 0;

    for (int64_t i = 0; i < n; i++) {
        double value = rms_norm_h(x, residual, i);
        squares += value * value;
    }
    return squares;
}

static struct rms_norm_row row_of(const union ovd_arg *args, int tensor, int dtype, int64_t row)
{
    return rms_norm_row_of((int)args[dtype].integer, args[tensor].pointer, args[tensor + 1].layout,
                           row);
}

static void store(const struct rms_norm_row *row, int64_t i, float value)
{
    ovd_store(row->dtype, (void *)row->data, row->first + i * row->step, value);
}

/* Normalises one row, and returns its rstd. */
static float norm_row(const union ovd_arg *args, int64_t row, int64_t n)
{
    const struct rms_norm_row x = row_of(args, X, DTYPE, row), y = row_of(args, Y, OUT_DTYPE, row);
    const struct rms_norm_row weight = row_of(args, WEIGHT, WEIGHT_DTYPE, 0);
    const struct rms_norm_row bias = row_of(args, BIAS, BIAS_DTYPE, 0);
    const struct rms_norm_row residual = row_of(args, RESIDUAL, DTYPE, row);
    const struct rms_norm_row residual_out = row_of(args, RESIDUAL_OUT, DTYPE, row);
    double scale = 1 / sqrt(sum_squares(&x, &residual, n) / (double)n + args[EPS].scalar);
    float offset = args[OFFSET].scalar;
    bool rounds = args[ROUNDS].integer;

    for (int64_t i = 0; i < n; i++) {
        float h = rms_norm_h(&x, &residual, i);
        /* round_before_weight rounds the fp32 product of h and the rstd that the caller gets. */
        double value = rounds ? ovd_round(x.dtype, h * (float)scale) : h * scale;

        if (weight.data) {
            float factor = rms_norm_load(&weight, i);
            value *= offset != 0 ? factor + offset : factor;
        }
        if (bias.data)
            value += rms_norm_load(&bias, i);
        if (residual_out.data)
            store(&residual_out, i, h);
        store(&y, i, (float)value);
    }
    return (float)scale;
}

void rms_norm_host_reference(const union ovd_arg *args)
{
    const struct ovd_layout *xs = args[X + 1].layout, *rs = args[RSTD + 1].layout;
    float *rstd = args[RSTD].pointer;
    int64_t m = ovd_rows(xs);

    for (int64_t row = 0; row < m; row++) {
        float scale = norm_row(args, row, ovd_columns(xs));
        if (rstd)
            rstd[ovd_offset(rs, rs->rank, row)] = scale;
    }
}
