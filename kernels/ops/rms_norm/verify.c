/* Checks rms_norm's outputs against fp64. */
#include <float.h>
#include <math.h>

#include "kernels/check/accuracy.h"
#include "kernels/check/op_data.h"
#include "kernels/contract/dtype.h"
#include "kernels/ops/rms_norm/rms_norm.h"

#define TILE 1024

/* The relative error of a sum of squares in fp32, which a negative eps can magnify. */
#define SUM_ERROR 2e-6

/* One row of the call, with the inputs as they were before it. */
struct row {
    const struct ovd_problem *problem;
    int64_t n, first; /* `first` is the row-major number of its first element */
    struct rms_norm_row x, residual, weight, bias, y, residual_out;
};

static struct rms_norm_row row_of(const struct ovd_problem *problem, const struct op_data *data,
                                  int index, int64_t number)
{
    const struct ovd_operand *operand = &problem->operands[index];

    return rms_norm_row_of(operand->dtype, op_data_input(problem, data, index), &operand->layout,
                           number);
}

static void load_tile(const struct rms_norm_row *row, int64_t column, int64_t count, float *values)
{
    dtype_load(row->dtype, row->data, row->first + column * row->step, row->step, count, values);
}

static void verify_residual_out(const struct row *row, struct accuracy *result)
{
    float got[TILE];
    double exact[TILE];

    for (int64_t column = 0; column < row->n; column += TILE) {
        int64_t count = row->n - column < TILE ? row->n - column : TILE;

        load_tile(&row->residual_out, column, count, got);
        for (int64_t i = 0; i < count; i++)
            exact[i] = rms_norm_h(&row->x, &row->residual, column + i);
        accuracy_add(result, &(struct accuracy_tile){"residual_out", row->x.dtype,
                                                     row->first + column, count, got, exact});
    }
}

static void verify_y(const struct row *row, double rstd, double slack, struct accuracy *result)
{
    const struct ovd_parameter *scalars = row->problem->scalars;
    bool rounds = scalars[RMS_NORM_ROUND_BEFORE_WEIGHT].value != 0;
    float offset = (float)scalars[RMS_NORM_WEIGHT_OFFSET].value, y[TILE];
    /* The dtype of h * rstd on its way to the weight, and what rounding to it adds to the bound. */
    int held = rounds ? row->x.dtype : OVD_F32;
    double rounding = rounds ? dtype_tolerance(held) : 0;
    double overflow = dtype_max(held) * (1 - rounding - slack), exact[TILE];
    /* A bias may cancel the product, whose own error then stays behind. */
    double product_error = row->bias.data ? dtype_tolerance(OVD_F32) + rounding + slack : 0;

    result->tolerance = fmax(result->tolerance, 2 * rounding);
    for (int64_t column = 0; column < row->n; column += TILE) {
        int64_t count = row->n - column < TILE ? row->n - column : TILE;
        double factor_squares = 0, product_squares = 0;

        load_tile(&row->y, column, count, y);
        for (int64_t i = 0; i < count; i++) {
            /* The op defines this sum as an fp32 one, so it is exact. */
            float factor = row->weight.data ? rms_norm_load(&row->weight, column + i) + offset : 1;
            double normed = rms_norm_h(&row->x, &row->residual, column + i) * rstd;
            double product = normed * factor;
            /* Either may overflow, though a small factor or the bias would bring it back. */
            bool overflowed =
                fabs(normed) > overflow || fabs(product) > FLT_MAX * (1 - product_error);

            exact[i] = row->bias.data ? product + rms_norm_load(&row->bias, column + i) : product;
            if (overflowed && !isfinite(y[i]))
                exact[i] = y[i];
            factor_squares += finite_square(factor);
            product_squares += isfinite(y[i]) ? finite_square(product) : 0;
        }
        /* h * rstd may also underflow, and the factor then magnifies what was lost. */
        double error_bound =
            dtype_floor(held) * sqrt(factor_squares) + product_error * sqrt(product_squares);
        accuracy_add(result, &(struct accuracy_tile){"y", row->y.dtype, row->first + column, count,
                                                     y, exact, slack + rounding, error_bound,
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

    for (int64_t number = 0; number < m; number++) {
        if (!accuracy_wants(result, "y", number * n, n) &&
            !accuracy_wants(result, "residual_out", number * n, n) &&
            !accuracy_wants(result, "rstd", number, 1))
            continue;

        const struct row row = {
            .problem = problem,
            .n = n,
            .first = number * n,
            .x = row_of(problem, data, RMS_NORM_X, number),
            .residual = row_of(problem, data, RMS_NORM_RESIDUAL, number),
            .weight = row_of(problem, data, RMS_NORM_WEIGHT, 0),
            .bias = row_of(problem, data, RMS_NORM_BIAS, 0),
            .y = row_of(problem, data, RMS_NORM_Y, number),
            .residual_out = row_of(problem, data, RMS_NORM_RESIDUAL_OUT, number),
        };
        double squares = rms_norm_row_squares(&row.x, &row.residual, n);
        double mean = squares / (double)n, exact = 1 / sqrt(mean + eps);
        /* How far an fp32 sum may move mean + eps: by rounding, and by squares that underflow. */
        double error_bound = (eps < 0 ? SUM_ERROR * mean : 0) + FLT_MIN;
        double slack = error_bound / fabs(mean + eps);

        if (row.residual.data)
            verify_residual_out(&row, result);
        /* Skip a row whose fp32 sum may overflow or cancel, as any answer may then be correct. */
        if (isfinite(squares) && (squares > FLT_MAX / 2 || slack > 0.5))
            continue;
        if (!isfinite(slack))
            slack = 0;
        verify_y(&row, exact, slack, result);
        if (rstd->dtype) {
            const float *got = data->now[RMS_NORM_RSTD];
            got += ovd_offset(&rstd->layout, rstd->layout.rank, number);
            accuracy_add(result,
                         &(struct accuracy_tile){"rstd", OVD_F32, number, 1, got, &exact, slack});
        }
    }
}
