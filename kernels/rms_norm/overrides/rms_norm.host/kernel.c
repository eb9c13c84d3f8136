/*
 * rms_norm for rows with unit stride. DTYPE is x's dtype, OUT_DTYPE y's, and WEIGHT the weight's
 * or 0. OFFSET says that weight_offset is not zero, and ROUND is round_before_weight.
 *
 * The sum is spelt out in LANES independent parts, so the compiler can vectorise it without
 * reordering it, and the bits are the same at any vector width.
 */
#include <math.h>
#include <ovd_half.h>

#define LANES 32

/* The fp32 lanes are emptied into an fp64 total this often, which bounds their rounding error. */
#define STRETCH 2048

ovd_host_kernel rms_norm;

static double sum_stretch(const void *x, int64_t first, int64_t count)
{
    float lanes[LANES] = {0};
    int64_t i = 0;

    for (; i + LANES <= count; i += LANES) {
        for (int lane = 0; lane < LANES; lane++) {
            float value = ovd_load(DTYPE, x, first + i + lane);
            lanes[lane] += value * value;
        }
    }
    for (int width = LANES / 2; width; width /= 2) {
        for (int lane = 0; lane < width; lane++)
            lanes[lane] += lanes[lane + width];
    }

    double sum = lanes[0];
    for (; i < count; i++) {
        double value = ovd_load(DTYPE, x, first + i);
        sum += value * value;
    }
    return sum;
}

static float norm_row(const void *restrict x, const void *restrict weight, void *restrict y,
                      int64_t n, float eps, float offset)
{
    double sum = 0;

    for (int64_t i = 0; i < n; i += STRETCH)
        sum += sum_stretch(x, i, n - i < STRETCH ? n - i : STRETCH);

    float scale = (float)(1 / sqrt(sum / (double)n + eps));
    for (int64_t i = 0; i < n; i++) {
        float value = ovd_load(DTYPE, x, i) * scale;
        if (ROUND)
            value = ovd_round(DTYPE, value);
        if (WEIGHT)
            value *= OFFSET ? ovd_load(WEIGHT, weight, i) + offset : ovd_load(WEIGHT, weight, i);
        ovd_store(OUT_DTYPE, y, i, value);
    }
    return scale;
}

void rms_norm(const union ovd_arg *args)
{
    const char *x = args[0].pointer;
    char *y = args[2].pointer;
    float *rstd = args[4].pointer;
    const struct ovd_layout *xs = args[1].layout, *ys = args[3].layout, *rs = args[5].layout;
    int64_t m = ovd_rows(xs), n = ovd_columns(xs);
    int64_t x_bytes = ovd_dtype_bytes(DTYPE), y_bytes = ovd_dtype_bytes(OUT_DTYPE);

    for (int64_t row = 0; row < m; row++) {
        float scale = norm_row(x + ovd_offset(xs, xs->rank - 1, row) * x_bytes, args[6].pointer,
                               y + ovd_offset(ys, ys->rank - 1, row) * y_bytes, n, args[7].scalar,
                               args[8].scalar);
        if (rstd)
            rstd[ovd_offset(rs, rs->rank, row)] = scale;
    }
}
