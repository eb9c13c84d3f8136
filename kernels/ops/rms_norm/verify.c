/* Checks rms_norm's outputs against fp64. */
#include <float.h>
#include <math.h>

#include "kernels/check/accuracy.h"
#include "kernels/check/op_data.h"
#include "kernels/check/sum_error.h"
#include "kernels/contract/dtype.h"
#include "kernels/ops/rms_norm/rms_norm.h"

#define TILE 1024

/* The relative error of any mean of squares in fp32, which a negative eps can magnify. */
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
    static const double NO_ALLOWANCES[TILE];

    for (int64_t column = 0; column < row->n; column += TILE) {
        int64_t count = row->n - column < TILE ? row->n - column : TILE;

        load_tile(&row->residual_out, column, count, got);
        for (int64_t i = 0; i < count; i++)
            exact[i] = rms_norm_h(&row->x, &row->residual, column + i);
        accuracy_add(result,
                     &(struct accuracy_tile){"residual_out", row->x.dtype, row->first + column,
                                             count, got, exact, NO_ALLOWANCES});
    }
}

/* A value that a correct kernel may miss by up to `error`. */
struct estimate {
    double value, error;
};

/*
 * Rounds u to `dtype`. Near the midpoint of two values, a correct kernel may round either way. The
 * caller allows for an overflow.
 */
static struct estimate round_estimate(int dtype, struct estimate u)
{
    double reach = u.error + dtype_tolerance(OVD_F32) * fabs(u.value);
    double nearest = ovd_round(dtype, (float)u.value),
           value = isfinite(nearest) ? nearest : u.value;
    double low = ovd_round(dtype, (float)(u.value - reach));
    double high = ovd_round(dtype, (float)(u.value + reach));

    return (struct estimate){value, fmax(high - value, value - low)};
}

/* `slack` is the relative error to allow in rstd, beyond the tolerance. */
static void verify_y(const struct row *row, double rstd, double slack, struct accuracy *result)
{
    const struct ovd_parameter *scalars = row->problem->scalars;
    bool rounds = scalars[RMS_NORM_ROUND_BEFORE_WEIGHT].value != 0;
    float offset = (float)scalars[RMS_NORM_WEIGHT_OFFSET].value, y[TILE];
    /* The dtype of u on its way to the weight. */
    int held = rounds ? row->x.dtype : OVD_F32;
    double tolerance = dtype_tolerance(OVD_F32), rounding = dtype_tolerance(held);
    double overflow = dtype_max(held) * (1 - rounding - slack), exact[TILE], allowances[TILE];
    /* h or h * weight may be flushed to zero, and rstd then magnifies what was lost. */
    double flushed = isfinite(rstd) ? FLT_MIN * rstd : 0, floor = dtype_floor(held) + flushed;

    result->tolerance = fmax(result->tolerance, rounds ? 2 * rounding : 0);
    for (int64_t column = 0; column < row->n; column += TILE) {
        int64_t count = row->n - column < TILE ? row->n - column : TILE;

        load_tile(&row->y, column, count, y);
        for (int64_t i = 0; i < count; i++) {
            /* The op defines this sum as an fp32 one, so it is exact. */
            float factor = row->weight.data ? rms_norm_load(&row->weight, column + i) + offset : 1;
            double normed = rms_norm_h(&row->x, &row->residual, column + i) * rstd;
            struct estimate u = {normed, slack * fabs(normed)};

            if (rounds)
                u = round_estimate(held, u);

            double product = u.value * factor;
            /* Either may overflow, though a small factor or the bias would bring it back. */
            bool overflowed =
                fabs(normed) > overflow || fabs(product) > FLT_MAX * (1 - rounding - slack);

            exact[i] = row->bias.data ? product + rms_norm_load(&row->bias, column + i) : product;
            if (overflowed && !isfinite(y[i]))
                exact[i] = y[i];
            /* A bias may cancel the product, and u * offset may cancel u * weight. */
            allowances[i] = (u.error + floor) * fabsf(factor) + flushed +
                            (row->bias.data ? tolerance * fabs(product) : 0) +
                            4 * FP32_ROUNDING * fabs(normed * offset);
        }
        accuracy_add(result, &(struct accuracy_tile){"y", row->y.dtype, row->first + column, count,
                                                     y, exact, allowances});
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
        struct square_sum sum = {0};

        for (int64_t i = 0; i < n; i++)
            square_sum_add(&sum, rms_norm_h(&row.x, &row.residual, i));

        double squares = sum.terms.magnitude;
        double mean = squares / (double)n, exact = 1 / sqrt(mean + eps);
        /* The square root halves a small error, but not one that a negative eps has magnified. */
        double share = eps < 0 ? SUM_ERROR + square_sum_error(&sum) : square_sum_error(&sum) / 2;
        /* Squares may also underflow. */
        double error_bound = share * mean + FLT_MIN;
        double slack = error_bound / fabs(mean + eps);

        if (row.residual.data)
            verify_residual_out(&row, result);
        /* Skip a row whose fp32 sum may overflow or cancel, as any answer may then be correct. */
        if (isfinite(squares) && (squares > FLT_MAX / 2 || slack > 0.5))
            continue;
        if (!isfinite(slack))
            slack = 0;
        if (accuracy_wants(result, "y", number * n, n))
            verify_y(&row, exact, slack, result);
        if (rstd->dtype) {
            const float *got = data->now[RMS_NORM_RSTD];
            got += ovd_offset(&rstd->layout, rstd->layout.rank, number);
            accuracy_add(result, &(struct accuracy_tile){"rstd", OVD_F32, number, 1, got, &exact,
                                                         .error_bound =
                                                             isfinite(exact) ? slack * exact : 0});
        }
    }
}
