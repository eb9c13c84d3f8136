/* Checks rms_norm's outputs against fp64. */
#include <float.h>
#include <math.h>

#include "kernels/accuracy.h"
#include "kernels/dtype.h"
#include "kernels/op_data.h"
#include "kernels/rms_norm/rms_norm.h"

#define TILE 1024

/* The relative error of a sum of squares in fp32, which a negative eps can magnify. */
#define SUM_ERROR 2e-6

static void load_tile(const struct ovd_operand *operand, const void *data, int64_t row,
                      int64_t column, int64_t count, float *values)
{
    const struct ovd_layout *layout = &operand->layout;
    int64_t stride = layout->stride[layout->rank - 1];

    dtype_load(operand->dtype, data, ovd_offset(layout, layout->rank - 1, row) + column * stride,
               stride, count, values);
}

/* What multiplies x * rstd. The op defines the sum as an fp32 one, so that is exact. */
static void load_factors(const struct ovd_problem *problem, const void *data, int64_t column,
                         int64_t count, float *factors)
{
    const struct ovd_operand *weight = &problem->operands[RMS_NORM_WEIGHT];
    float offset = (float)problem->scalars[RMS_NORM_WEIGHT_OFFSET].value;

    if (weight->dtype)
        load_tile(weight, data, 0, column, count, factors);
    for (int64_t i = 0; i < count; i++)
        factors[i] = weight->dtype ? factors[i] + offset : 1;
}

static void verify_y(const struct ovd_problem *problem, void *const *data, int64_t row, double rstd,
                     double slack, struct accuracy *result)
{
    const struct ovd_operand *operands = problem->operands;
    bool rounds = problem->scalars[RMS_NORM_ROUND_BEFORE_WEIGHT].value != 0;
    /* The dtype of x * rstd on its way to the weight, and what a rounding to it adds to the bound.
     */
    int held = rounds ? operands[RMS_NORM_X].dtype : OVD_F32;
    double rounding = rounds ? dtype_tolerance(held) : 0;
    double overflow = dtype_max(held) * (1 - rounding - slack);
    int64_t n = ovd_columns(&operands[RMS_NORM_X].layout);
    float x[TILE], factors[TILE], y[TILE];
    double exact[TILE];

    result->tolerance = fmax(result->tolerance, 2 * rounding);
    for (int64_t column = 0; column < n; column += TILE) {
        int64_t count = n - column < TILE ? n - column : TILE;
        double factor_squares = 0;

        load_tile(&operands[RMS_NORM_X], data[RMS_NORM_X], row, column, count, x);
        load_tile(&operands[RMS_NORM_Y], data[RMS_NORM_Y], row, column, count, y);
        load_factors(problem, data[RMS_NORM_WEIGHT], column, count, factors);
        for (int64_t i = 0; i < count; i++) {
            /* x * rstd may overflow, though a small factor would have brought it back. */
            bool overflowed = fabs(x[i] * rstd) > overflow && !isfinite(y[i]);
            exact[i] = overflowed ? y[i] : x[i] * rstd * factors[i];
            factor_squares += isfinite(factors[i]) ? (double)factors[i] * factors[i] : 0;
        }
        /* It may also underflow, and the factor then magnifies what was lost. */
        accuracy_add(result, &(struct accuracy_tile){
                                 "y", operands[RMS_NORM_Y].dtype, row * n + column, count, y, exact,
                                 slack + rounding, dtype_floor(held) * sqrt(factor_squares),
                                 rounds ? held : 0});
    }
}

void rms_norm_verify(const struct ovd_problem *problem, const struct op_data *data,
                     struct accuracy *result)
{
    const struct ovd_operand *x = &problem->operands[RMS_NORM_X];
    const struct ovd_operand *rstd = &problem->operands[RMS_NORM_RSTD];
    double eps = (float)problem->scalars[RMS_NORM_EPS].value;
    int64_t n = ovd_columns(&x->layout), m = n || rstd->dtype ? ovd_rows(&x->layout) : 0;

    for (int64_t row = 0; row < m; row++) {
        double squares = rms_norm_row_squares(x->dtype, data->now[RMS_NORM_X], &x->layout, row);
        double mean = squares / (double)n, exact = 1 / sqrt(mean + eps);
        /* How far an fp32 sum may move mean + eps: by rounding, and by squares that underflow. */
        double doubt = (eps < 0 ? SUM_ERROR * mean : 0) + FLT_MIN;
        double slack = doubt / fabs(mean + eps);

        /* In these rows a right kernel may give any answer. */
        if (isfinite(squares) && (squares > FLT_MAX / 2 || slack > 0.5))
            continue;
        if (!isfinite(slack))
            slack = 0;
        verify_y(problem, data->now, row, exact, slack, result);
        if (rstd->dtype) {
            const float *got = data->now[RMS_NORM_RSTD];
            got += ovd_offset(&rstd->layout, rstd->layout.rank, row);
            accuracy_add(result,
                         &(struct accuracy_tile){"rstd", OVD_F32, row, 1, got, &exact, slack});
        }
    }
}
