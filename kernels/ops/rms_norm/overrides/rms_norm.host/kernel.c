/*
 * rms_norm for rows with unit stride. DTYPE is x's dtype, OUT_DTYPE y's, and WEIGHT and BIAS are
 * those operands' or 0. RESIDUAL says that there is one, OFFSET that weight_offset is not zero, and
 * ROUND is round_before_weight.
 *
 * The sum is spelt out in LANES independent parts, so the compiler can vectorise it without
 * reordering it, and the bits are the same at any vector width.
 */
#include <math.h>
#include <ovd_half.h>

#define LANES 32

/* The fp32 lanes are emptied into an fp64 total this often, which bounds their rounding error. */
#define STRETCH 2048

/*
 * An output may be its input, so `restrict` would be untrue. But they are the same element for
 * element or else apart, and no turn of a loop depends on another.
 */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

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

static void add_row(const void *x, const void *residual, void *sum, int64_t n)
{
    INDEPENDENT
    for (int64_t i = 0; i < n; i++)
        ovd_store(DTYPE, sum, i, ovd_load(DTYPE, x, i) + ovd_load(DTYPE, residual, i));
}

static float norm_row(const void *x, const void *weight, const void *bias, void *y, int64_t n,
                      float eps, float offset)
{
    double sum = 0;

    for (int64_t i = 0; i < n; i += STRETCH)
        sum += sum_stretch(x, i, n - i < STRETCH ? n - i : STRETCH);

    float scale = (float)(1 / sqrt(sum / (double)n + eps));
    INDEPENDENT
    for (int64_t i = 0; i < n; i++) {
        float value = ovd_load(DTYPE, x, i) * scale;
        if (ROUND)
            value = ovd_round(DTYPE, value);
        if (WEIGHT)
            value *= OFFSET ? ovd_load(WEIGHT, weight, i) + offset : ovd_load(WEIGHT, weight, i);
        if (BIAS)
            value += ovd_load(BIAS, bias, i);
        ovd_store(OUT_DTYPE, y, i, value);
    }
    return scale;
}

/* `tensor` is followed by its layout. */
static void *row_of(const union ovd_arg *tensor, int dtype, int64_t row)
{
    const struct ovd_layout *layout = tensor[1].layout;

    return (char *)tensor->pointer +
           ovd_offset(layout, layout->rank - 1, row) * ovd_dtype_bytes(dtype);
}

void rms_norm(const union ovd_arg *args)
{
    const struct ovd_layout *xs = args[1].layout, *rs = args[5].layout;
    float *rstd = args[4].pointer;
    int64_t m = ovd_rows(xs), n = ovd_columns(xs);

    for (int64_t row = 0; row < m; row++) {
        const void *h = row_of(&args[0], DTYPE, row);

        if (RESIDUAL) {
            void *sum = row_of(&args[12], DTYPE, row);
            add_row(h, row_of(&args[10], DTYPE, row), sum, n);
            h = sum;
        }

        float scale = norm_row(h, args[6].pointer, args[9].pointer,
                               row_of(&args[2], OUT_DTYPE, row), n, args[7].scalar, args[8].scalar);
        if (rstd)
            rstd[ovd_offset(rs, rs->rank, row)] = scale;
    }
}
