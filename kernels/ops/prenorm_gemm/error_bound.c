/*
 * A worst-case bound for TF32 would be loose enough to hide a missing part of a long sum. But a is
 * exact in TF32, and there are only three ways to round b. So this computes the error that each of
 * them gives on these inputs.
 */
#include "kernels/ops/prenorm_gemm/error_bound.h"

#include <float.h>
#include <math.h>

#include "kernels/check/sum_error.h"
#include "ovd_half.h"

/* The bits of an f32 that TF32 lacks. */
#define DROPPED 13

enum rounding { TRUNCATED, TIES_AWAY, TIES_EVEN, ROUNDINGS };

static float to_tf32(float value, enum rounding rounding)
{
    uint32_t bits = ovd_float_to_bits(value), half = 1U << (DROPPED - 1);

    if (rounding != TRUNCATED)
        bits += rounding == TIES_AWAY ? half : half - 1 + (bits >> DROPPED & 1);
    return ovd_float_from_bits(bits >> DROPPED << DROPPED);
}

/* Rounding errors add up like a random walk. But tensor cores truncate, so theirs grow linearly. */
double prenorm_drift(int64_t k)
{
    return FLT_EPSILON * (2 * sqrt((double)k) + (double)k / 16);
}

bool prenorm_is_exact(struct prenorm_tensor a, struct prenorm_tensor b, int64_t row, int64_t column)
{
    struct sum_terms terms = {0};

    for (int64_t i = 0; i < a.layout->size[1]; i++) {
        float x = ovd_load(OVD_BF16, a.data, prenorm_at(a, row, i));
        float y = ovd_load(OVD_F32, b.data, prenorm_at(b, column, i));

        sum_terms_add(&terms, (double)x * y);
        if (to_tf32(y, TRUNCATED) != y || fpclassify(x) == FP_SUBNORMAL ||
            fpclassify(y) == FP_SUBNORMAL || !sum_terms_exact(&terms))
            return false;
    }
    return true;
}

double prenorm_error_bound(struct prenorm_tensor a, struct prenorm_tensor b, int64_t row,
                           int64_t column)
{
    int64_t k = a.layout->size[1];
    double errors[ROUNDINGS] = {0}, worst = 0;
    double sum = 0, peak = 0, magnitudes = 0, squares = 0, flushed = 0;

    for (int64_t i = 0; i < k; i++) {
        double x = ovd_load(OVD_BF16, a.data, prenorm_at(a, row, i));
        float y = ovd_load(OVD_F32, b.data, prenorm_at(b, column, i));
        double term = x * y;

        sum += term;
        peak = fabs(sum) > peak ? fabs(sum) : peak;
        magnitudes += fabs(term);
        squares += term * term;
        if (fabs(x) < FLT_MIN || fabsf(y) < FLT_MIN || fabs(term) < FLT_MIN)
            flushed += fabs(term);
        for (enum rounding rounding = TRUNCATED; rounding < ROUNDINGS; rounding++)
            errors[rounding] += x * to_tf32(y, rounding) - term;
    }
    for (enum rounding rounding = TRUNCATED; rounding < ROUNDINGS; rounding++)
        worst = isnan(errors[rounding]) ? INFINITY : fmax(worst, fabs(errors[rounding]));
    if (magnitudes * (1 + 0x1p-10) > FLT_MAX)
        return INFINITY;

    /* A kernel may be finer than TF32, as with b in two bf16 halves, and add in any order. */
    double finer = 0x1p-14 * sqrt(squares), reordered = 8 * FLT_EPSILON * magnitudes;
    return worst + finer + reordered + flushed + prenorm_drift(k) * peak;
}
