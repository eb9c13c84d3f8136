/*
 * y = x / sqrt(mean(x^2) + eps) * (weight + offset), for each row. The planner defines DTYPE as x's
 * dtype, OUT_DTYPE as y's, WEIGHT as the weight's or 0, and ROUND as round_before_weight.
 */
#include <math.h>
#include <ovd_half.h>

ovd_host_kernel rms_norm;

/* The arguments come in the order in which the planner passed them. */
void rms_norm(const union ovd_arg *args)
{
    const void *x = args[0].pointer, *weight = args[1].pointer;
    void *y = args[2].pointer;
    float *rstd = args[3].pointer; /* NULL if the caller does not want it */
    int64_t rows = args[4].integer, n = args[5].integer;
    int64_t x_stride = args[6].integer, y_stride = args[7].integer;
    float eps = args[8].scalar, offset = args[9].scalar;

    for (int64_t row = 0; row < rows; row++) {
        double sum = 0;

        for (int64_t i = 0; i < n; i++) {
            double value = ovd_load(DTYPE, x, row * x_stride + i);
            sum += value * value;
        }

        float scale = (float)(1 / sqrt(sum / (double)n + eps));
        for (int64_t i = 0; i < n; i++) {
            float value = ovd_load(DTYPE, x, row * x_stride + i) * scale;
            if (ROUND)
                value = ovd_round(DTYPE, value);
            if (WEIGHT)
                value *= ovd_load(WEIGHT, weight, i) + offset;
            ovd_store(OUT_DTYPE, y, row * y_stride + i, value);
        }
        if (rstd)
            rstd[row] = scale;
    }
}
