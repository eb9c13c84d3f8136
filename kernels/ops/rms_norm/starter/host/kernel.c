/*
 * y = h / sqrt(mean(h^2) + eps) * (weight + offset) + bias, for each row, where h is x or
 * x + residual. The planner defines DTYPE as x's dtype, OUT_DTYPE as y's, WEIGHT and BIAS as those
 * operands' or 0, RESIDUAL as whether there is one, and ROUND as round_before_weight.
 *
 * y may be x, and residual_out may be residual, so no element is read after it is written over.
 */
#include <math.h>
#include <ovd_half.h>

ovd_host_kernel rms_norm;

static float load_h(const void *x, int64_t in_x, const void *residual, int64_t in_residual)
{
    float value = ovd_load(DTYPE, x, in_x);

    return RESIDUAL ? ovd_round(DTYPE, value + ovd_load(DTYPE, residual, in_residual)) : value;
}

/* The arguments come in the order in which the planner passed them. */
void rms_norm(const union ovd_arg *args)
{
    const void *x = args[0].pointer, *weight = args[1].pointer;
    void *y = args[2].pointer;
    float *rstd = args[3].pointer; /* NULL if the caller does not want it */
    int64_t rows = args[4].integer, n = args[5].integer;
    int64_t x_stride = args[6].integer, y_stride = args[7].integer;
    float eps = args[8].scalar, offset = args[9].scalar;
    const void *bias = args[10].pointer, *residual = args[11].pointer;
    void *residual_out = args[12].pointer;

    for (int64_t row = 0; row < rows; row++) {
        double sum = 0;

        for (int64_t i = 0; i < n; i++) {
            double value = load_h(x, row * x_stride + i, residual, row * n + i);
            sum += value * value;
        }

        float scale = (float)(1 / sqrt(sum / (double)n + eps));
        for (int64_t i = 0; i < n; i++) {
            float h = load_h(x, row * x_stride + i, residual, row * n + i), value = h * scale;
            if (RESIDUAL)
                ovd_store(DTYPE, residual_out, row * n + i, h);
            if (ROUND)
                value = ovd_round(DTYPE, value);
            if (WEIGHT)
                value *= ovd_load(WEIGHT, weight, i) + offset;
            if (BIAS)
                value += ovd_load(BIAS, bias, i);
            ovd_store(OUT_DTYPE, y, row * y_stride + i, value);
        }
        if (rstd)
            rstd[row] = scale;
    }
}
