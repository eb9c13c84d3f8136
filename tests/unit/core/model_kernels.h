/*
 * The four ops as the least careful correct kernels compute them, with one fp32 accumulator for
 * each sum, and with a fault if one is asked for. The norms' tensors must be contiguous.
 */
#pragma once

#include <math.h>

#include "kernels/ops/grouped_gemm/exact.h"
#include "kernels/ops/grouped_gemm/grouped_gemm.h"
#include "kernels/ops/prenorm_gemm/prenorm_gemm.h"
#include "kernels/ops/rms_norm/rms_norm.h"
#include "kernels/ops/rms_norm_backward/rms_norm_backward.h"

enum fault {
    NO_FAULT,
    TRUNCATES,
    TRUNCATES_THE_LAST_COLUMN,
    LOSES_THE_LAST_TERM, /* of a sum along a row, or along the depth */
    LOSES_A_MIDDLE_TERM,
    LOSES_THE_LAST_ROW, /* of dweight */
    DIVIDES_BY_ONE_LESS,
    IS_HIGH_BY_A_THOUSANDTH,
    FIXES_EPS,
    SWAPS_ROUND_BEFORE_WEIGHT,
    SQUARES_THE_UNROUNDED_SUM,
    ROUNDS_THE_FACTOR,
    ROUNDS_TWICE,
    PASSES_THROUGH_F16,
    ROUNDS_PARTIAL_SUMS,
    NEVER_PROMOTES,
};

struct model {
    const struct ovd_problem *problem;
    void *const *data;
    enum fault fault;
};

static inline int dtype_of(const struct model *model, int operand)
{
    return model->problem->operands[operand].dtype;
}

static inline float get(const struct model *model, int operand, int64_t at)
{
    return dtype_of(model, operand) ? ovd_load(dtype_of(model, operand), model->data[operand], at)
                                    : 0;
}

/* Keeps this many bits after the leading one. */
static inline double cut(double value, int bits)
{
    double unit = value != 0 && isfinite(value) ? ldexp(1, ilogb(value) - bits) : 1;

    return trunc(value / unit) * unit;
}

static inline void put(const struct model *model, int operand, int64_t at, float value)
{
    const struct ovd_operand *output = &model->problem->operands[operand];

    if (!output->dtype)
        return;
    if (model->fault == TRUNCATES ||
        (model->fault == TRUNCATES_THE_LAST_COLUMN && (at + 1) % ovd_columns(&output->layout) == 0))
        value = (float)cut(value, output->dtype == OVD_F32   ? 23
                                  : output->dtype == OVD_F16 ? 10
                                                             : 7);
    ovd_store(output->dtype, model->data[operand], at,
              model->fault == IS_HIGH_BY_A_THOUSANDTH ? value * 1.001F : value);
}

static inline bool keeps(const struct model *model, int64_t term, int64_t end)
{
    return model->fault == LOSES_THE_LAST_TERM
               ? term != end - 1
               : model->fault != LOSES_A_MIDDLE_TERM || term != end / 3;
}

static inline float rounded_if(const struct model *model, enum fault fault, int dtype, float value)
{
    return model->fault == fault ? ovd_round(dtype, value) : value;
}

static inline float factor_of(const struct model *model, int weight, int64_t column, float offset)
{
    return dtype_of(model, weight) ? rounded_if(model, ROUNDS_THE_FACTOR, dtype_of(model, weight),
                                                get(model, weight, column) + offset)
                                   : 1;
}

static inline void model_norm(const struct model *model)
{
    const struct ovd_operand *x = &model->problem->operands[RMS_NORM_X];
    const struct ovd_parameter *scalars = model->problem->scalars;
    float eps = model->fault == FIXES_EPS ? 1e-6F : (float)scalars[RMS_NORM_EPS].value;
    bool rounds = (scalars[RMS_NORM_ROUND_BEFORE_WEIGHT].value != 0) !=
                  (model->fault == SWAPS_ROUND_BEFORE_WEIGHT);
    int64_t n = ovd_columns(&x->layout);

    for (int64_t row = 0; row < ovd_rows(&x->layout); row++) {
        float squares = 0;

        for (int64_t i = 0, at = row * n; i < n; i++, at++) {
            float h = get(model, RMS_NORM_X, at) + get(model, RMS_NORM_RESIDUAL, at);

            h = model->fault == SQUARES_THE_UNROUNDED_SUM ? h : ovd_round(x->dtype, h);
            squares +=
                keeps(model, i, n) ? rounded_if(model, PASSES_THROUGH_F16, OVD_F16, h) * h : 0;
        }

        float rstd =
            1 / sqrtf(squares * (1 / (float)(n - (model->fault == DIVIDES_BY_ONE_LESS))) + eps);
        put(model, RMS_NORM_RSTD, row, rstd);
        for (int64_t i = 0, at = row * n; i < n; i++, at++) {
            float h =
                ovd_round(x->dtype, get(model, RMS_NORM_X, at) + get(model, RMS_NORM_RESIDUAL, at));
            float u = rounds ? ovd_round(x->dtype, h * rstd) : h * rstd;

            u *= factor_of(model, RMS_NORM_WEIGHT, i, (float)scalars[RMS_NORM_WEIGHT_OFFSET].value);
            put(model, RMS_NORM_RESIDUAL_OUT, at, h);
            put(model, RMS_NORM_Y, at,
                rounded_if(model, ROUNDS_TWICE, x->dtype, u) + get(model, RMS_NORM_BIAS, i));
        }
    }
}

static inline void model_backward(const struct model *model)
{
    const struct ovd_operand *x = &model->problem->operands[BACKWARD_X];
    float offset = (float)model->problem->scalars[BACKWARD_WEIGHT_OFFSET].value;
    int64_t m = ovd_rows(&x->layout), n = ovd_columns(&x->layout);

    for (int64_t row = 0; dtype_of(model, BACKWARD_DX) && row < m; row++) {
        float rstd = get(model, BACKWARD_RSTD, row), dot = 0;

        for (int64_t i = 0, at = row * n; i < n; i++, at++) {
            float g = get(model, BACKWARD_DY, at) * factor_of(model, BACKWARD_WEIGHT, i, offset);
            dot += keeps(model, i, n) ? g * get(model, BACKWARD_X, at) : 0;
        }
        dot *= rstd * rstd * rstd / (float)(n - (model->fault == DIVIDES_BY_ONE_LESS));
        for (int64_t i = 0, at = row * n; i < n; i++, at++) {
            float g = get(model, BACKWARD_DY, at) * factor_of(model, BACKWARD_WEIGHT, i, offset);
            float dx = rounded_if(model, ROUNDS_TWICE, x->dtype,
                                  rstd * g - get(model, BACKWARD_X, at) * dot);

            put(model, BACKWARD_DX, at, dx + get(model, BACKWARD_DRESIDUAL, at));
        }
    }
    for (int64_t i = 0; i < n; i++) {
        float weight = 0, bias = 0;

        for (int64_t row = 0; row < m; row++) {
            float dy = get(model, BACKWARD_DY, row * n + i);

            if (row < m - (model->fault == LOSES_THE_LAST_ROW))
                weight += dy * get(model, BACKWARD_X, row * n + i) * get(model, BACKWARD_RSTD, row);
            bias += dy;
            if (row == m / 2)
                weight = rounded_if(model, ROUNDS_PARTIAL_SUMS, OVD_BF16, weight);
        }
        put(model, BACKWARD_DWEIGHT, i, weight);
        put(model, BACKWARD_DBIAS, i, bias);
    }
}

/* As a tensor core adds a few terms to a sum: each is cut to the bits that the largest keeps. */
static inline double add_aligned(double sum, const double *terms, int count, int bits)
{
    double largest = fabs(sum), total = sum;

    for (int i = 0; i < count; i++) {
        largest = fmax(largest, fabs(terms[i]));
        total += terms[i];
    }
    if (largest == 0 || !isfinite(total))
        return total;

    double unit = ldexp(1, ilogb(largest) - bits);
    total = trunc(sum / unit);
    for (int i = 0; i < count; i++)
        total += trunc(terms[i] / unit);
    return cut(total * unit, bits < 23 ? bits : 23);
}

static inline void model_prenorm(const struct model *model)
{
    const struct ovd_layout *out = &model->problem->operands[PRENORM_OUT].layout;
    int64_t n = ovd_columns(out), k = ovd_columns(&model->problem->operands[PRENORM_A].layout);

    for (int64_t at = 0; at < ovd_rows(out) * n; at++) {
        double sum = 0, terms[8];
        float squares = 0;

        for (int64_t i = 0; i < k; i++) {
            float a = get(model, PRENORM_A, at / n * k + i);
            float b = rounded_if(model, PASSES_THROUGH_F16, OVD_F16,
                                 get(model, PRENORM_B, at % n * k + i));

            squares += keeps(model, i, k) || model->fault == LOSES_THE_LAST_TERM ? a * a : 0;
            terms[i % 8] =
                keeps(model, i, k) || model->fault == LOSES_A_MIDDLE_TERM ? a * cut(b, 10) : 0;
            if (i % 8 == 7 || i == k - 1)
                sum = add_aligned(sum, terms, (int)(i % 8) + 1, 24);
        }
        put(model, PRENORM_OUT, at, (float)sum);
        ovd_store(OVD_F32, model->data[PRENORM_SQR_SUM], at / n, squares);
    }
}

static inline float model_dot(const struct model *model, const struct exact_inputs *in,
                              const struct gemm_piece *piece, int64_t row, int64_t column)
{
    bool fp8 = in->dtype == OVD_E4M3;
    int each = fp8 ? 32 : 8, count = 0;
    double sum = 0, terms[32];
    float total = 0;

    for (int64_t k = piece->depth.first; k < piece->depth.end; k++) {
        float a = get(model, GEMM_A, gemm_at(in->gemm->a, piece->group, row, k));
        float b = get(model, GEMM_B, gemm_at(in->gemm->b, piece->group, k, column));
        bool is_last = k == piece->depth.end - 1;

        terms[count++] = keeps(model, k, piece->depth.end)
                             ? (double)rounded_if(model, PASSES_THROUGH_F16, OVD_F16, a) * b
                             : 0;
        if (in->dtype == OVD_F32)
            sum = (float)(sum + terms[--count]);
        if (count && (is_last || (k + 1) % each == 0)) {
            sum = add_aligned(sum, terms, count, fp8 ? 13 : 24);
            count = 0;
        }
        if (is_last ||
            ((k + 1) % GEMM_SCALE_BLOCK == 0 &&
             (fp8 ? model->fault != NEVER_PROMOTES : model->fault == ROUNDS_PARTIAL_SUMS))) {
            total += rounded_if(model, ROUNDS_PARTIAL_SUMS, OVD_BF16, (float)sum) *
                     ((float)exact_scale_a(in, piece->group, row, k) *
                      (float)exact_scale_b(in, piece->group, k, column));
            sum = 0;
        }
    }
    return total;
}

static inline void model_gemm(const struct model *model)
{
    void *const *data = model->data;
    struct gemm gemm = gemm_of(model->problem);
    struct exact_inputs in = {&gemm, dtype_of(model, GEMM_A), .scale_a = data[GEMM_SCALE_A],
                              data[GEMM_SCALE_B]};
    long long cursor = 0;

    for (int64_t index = 0; index < gemm_piece_count(&gemm); index++) {
        struct gemm_piece piece =
            gemm_next_piece(&gemm, data[gemm_bounds_index(model->problem)], index, &cursor);

        for (int64_t i = piece.rows.first; i < piece.rows.end; i++) {
            for (int64_t j = piece.columns.first; j < piece.columns.end; j++) {
                int64_t at = gemm_at(gemm.out, piece.group, i, j);
                float old = gemm_accumulates(model->problem) ? get(model, GEMM_OUT, at) : 0;

                put(model, GEMM_OUT, at, old + model_dot(model, &in, &piece, i, j));
            }
        }
    }
}

static inline void model_run(const struct op *op, const struct model *model)
{
    if (op == &rms_norm_op)
        model_norm(model);
    else if (op == &rms_norm_backward_op)
        model_backward(model);
    else if (op == &prenorm_gemm_op)
        model_prenorm(model);
    else
        model_gemm(model);
}
