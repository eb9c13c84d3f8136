/* rms_norm on the CPU, an element at a time, with sums in fp64. */
#include <math.h>

#include "kernels/rms_norm/rms_norm.h"
#include "ovd_half.h"

double rms_norm_row_squares(int dtype, const void *x, const struct ovd_layout *layout, int64_t row)
{
    int64_t n = ovd_columns(layout), step = layout->stride[layout->rank - 1];
    int64_t start = ovd_offset(layout, layout->rank - 1, row);
    double squares = 0;

    for (int64_t i = 0; i < n; i++) {
        double value = ovd_load(dtype, x, start + i * step);
        squares += value * value;
    }
    return squares;
}

void rms_norm_host_reference(const union ovd_arg *args)
{
    const void *x = args[0].pointer, *weight = args[2].pointer;
    void *y = args[4].pointer;
    float *rstd = args[6].pointer;
    const struct ovd_layout *xs = args[1].layout, *ws = args[3].layout;
    const struct ovd_layout *ys = args[5].layout, *rs = args[7].layout;
    int dtype = (int)args[8].integer, weight_dtype = (int)args[9].integer;
    int out_dtype = (int)args[11].integer;
    float offset = args[12].scalar;
    bool rounds = args[13].integer;
    int64_t m = ovd_rows(xs), n = ovd_columns(xs), last = xs->rank - 1;

    for (int64_t row = 0; row < m; row++) {
        double mean = rms_norm_row_squares(dtype, x, xs, row) / (double)n;
        double scale = 1 / sqrt(mean + args[10].scalar);
        int64_t from = ovd_offset(xs, last, row), to = ovd_offset(ys, last, row);

        for (int64_t i = 0; i < n; i++) {
            float element = ovd_load(dtype, x, from + i * xs->stride[last]);
            /* What is rounded is the fp32 product with the rstd that the caller gets. */
            double value = rounds ? ovd_round(dtype, element * (float)scale) : element * scale;

            if (weight_dtype) {
                float factor = ovd_load(weight_dtype, weight, i * ws->stride[0]);
                value *= offset != 0 ? factor + offset : factor;
            }
            ovd_store(out_dtype, y, to + i * ys->stride[last], (float)value);
        }
        if (rstd)
            rstd[ovd_offset(rs, rs->rank, row)] = (float)scale;
    }
}
