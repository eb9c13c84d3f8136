/*
 * With u = x * rstd and g = dy * (weight + offset): dx = rstd * (g - u * mean(g * u)) + dresidual
 * for each row, and dweight and dbias are the sums of dy * u and of dy over the rows. The planner
 * defines X_DTYPE, DY_DTYPE and so on as each operand's dtype, or 0 if the caller left it out.
 */
#include <ovd_half.h>

ovd_host_kernel rms_norm_backward;

static float factor(const void *weight, int64_t i, float offset)
{
    return WEIGHT_DTYPE ? ovd_load(WEIGHT_DTYPE, weight, i) + offset : 1;
}

/* The arguments come in the order in which the planner passed them. */
void rms_norm_backward(const union ovd_arg *args)
{
    const void *dy = args[0].pointer, *x = args[1].pointer;
    const float *rstd = args[2].pointer;
    const void *weight = args[3].pointer, *dresidual = args[4].pointer;
    void *dx = args[5].pointer, *dweight = args[6].pointer, *dbias = args[7].pointer;
    int64_t rows = args[8].integer, n = args[9].integer;
    int64_t dy_stride = args[10].integer, x_stride = args[11].integer;
    int64_t dresidual_stride = args[12].integer, dx_stride = args[13].integer;
    float offset = args[14].scalar;
    double *weight_sums = args[15].pointer, *bias_sums = weight_sums + n;

    /* ovd does not clear the workspace. */
    memset(weight_sums, 0, 2 * n * sizeof *weight_sums);
    for (int64_t row = 0; row < rows; row++) {
        double dot = 0;

        for (int64_t i = 0; i < n; i++) {
            float gradient = ovd_load(DY_DTYPE, dy, row * dy_stride + i);
            float u = ovd_load(X_DTYPE, x, row * x_stride + i) * rstd[row];
            dot += gradient * factor(weight, i, offset) * u;
            weight_sums[i] += gradient * u;
            bias_sums[i] += gradient;
        }

        float mean = (float)(dot / (double)n);
        for (int64_t i = 0; DX_DTYPE && i < n; i++) {
            float g = ovd_load(DY_DTYPE, dy, row * dy_stride + i) * factor(weight, i, offset);
            float u = ovd_load(X_DTYPE, x, row * x_stride + i) * rstd[row];
            float added =
                DRESIDUAL_DTYPE ? ovd_load(X_DTYPE, dresidual, row * dresidual_stride + i) : 0;
            ovd_store(X_DTYPE, dx, row * dx_stride + i, rstd[row] * (g - u * mean) + added);
        }
    }
    for (int64_t i = 0; i < n; i++) {
        if (DWEIGHT_DTYPE)
            ovd_store(DWEIGHT_DTYPE, dweight, i, (float)weight_sums[i]);
        if (DBIAS_DTYPE)
            ovd_store(DBIAS_DTYPE, dbias, i, (float)bias_sums[i]);
    }
}
