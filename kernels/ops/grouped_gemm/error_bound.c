#include "kernels/ops/grouped_gemm/error_bound.h"

#include <float.h>
#include <math.h>

#include "kernels/check/sum_error.h"
#include "kernels/contract/dtype.h"
#include "kernels/ops/grouped_gemm/truncation.h"

/* Tensor cores add this many 16-bit terms at a time, and cut each one to fit the largest. */
#define INSTRUCTION_TERMS 16

/* Tensor cores align a subnormal factor as if it were the least normal value. */
static double least_normal(int dtype)
{
    return dtype == OVD_E4M3 ? TRUNCATION_LEAST_NORMAL : dtype == OVD_F16 ? 0x1p-14 : FLT_MIN;
}

/* Whether tensor cores keep every bit of the unscaled terms. `largest` is as they align it. */
static bool fits_tensor_cores(int dtype, const struct sum_terms *terms, double largest)
{
    double run = fmax(largest, fmin(GEMM_SCALE_BLOCK * largest, terms->magnitude));

    if (!terms->count || dtype == OVD_F32)
        return true;
    return dtype == OVD_E4M3 ? run < (1 << TRUNCATION_FRACTION_BITS) * terms->unit
                             : largest <= EXACT_SUM_LIMIT * terms->unit;
}

/* Whether no correct kernel loses anything in adding up one element. Most data end this early. */
static bool is_exact(const struct exact_inputs *in, const struct gemm_piece *part, int64_t row,
                     int64_t column, double old)
{
    struct sum_terms plain = {0}, scaled = {0};
    double least = least_normal(in->dtype), largest = 0;
    bool scales_round = false;

    for (int64_t k = part->depth.first; k < part->depth.end; k++) {
        float a = ovd_load(in->dtype, in->a, gemm_at(in->gemm->a, part->group, row, k));
        float b = ovd_load(in->dtype, in->b, gemm_at(in->gemm->b, part->group, k, column));
        double scale =
            exact_scale_a(in, part->group, row, k) * exact_scale_b(in, part->group, k, column);

        sum_terms_add(&plain, (double)a * b);
        sum_terms_add(&scaled, scale * a * b);
        largest = fmax(largest, fmax(fabsf(a), least) * fmax(fabsf(b), least));
        scales_round |= lowest_bit(scale) != fabs(scale);
        if (!sum_terms_exact(&scaled) || (scales_round && scaled.count > 1) ||
            !fits_tensor_cores(in->dtype, &plain, largest) || fpclassify(a) == FP_SUBNORMAL ||
            fpclassify(b) == FP_SUBNORMAL)
            return false;
    }
    /* A kernel may start its sum from the old value. */
    if (scaled.count > 1)
        sum_terms_add(&scaled, old);
    return sum_terms_exact(&scaled);
}

/*
 * The usual error of an fp32 sum, as a share of its largest partial sum. Rounding errors add up
 * like a random walk. But tensor cores truncate, so their errors grow linearly.
 */
static double drift(int dtype, double depth)
{
    return FLT_EPSILON * (2 * sqrt(depth) + (dtype == OVD_F32 ? 0 : depth / INSTRUCTION_TERMS));
}

double gemm_error_bound(const struct exact_inputs *inputs, const struct exact_tile *tile, int64_t i,
                        const double *old)
{
    const struct gemm_piece *part = &tile->part;
    double depth = (double)gemm_length(part->depth), usual = 0, worst = 0, sums = 0;

    for (int64_t j = 0; j < gemm_length(part->columns); j++) {
        double a = sqrt(tile->a_squares[i]), b = sqrt(tile->b_squares[j]);
        /* a * b bounds the sum of the terms' magnitudes, which covers cancellation. */
        double peak = tile->peak[i][j] + fabs(old[j]);
        double flushed = FLT_MIN * (depth + sqrt(depth) * (a + b));

        if (!isfinite(peak + a * b) ||
            is_exact(inputs, part, part->rows.first + i, part->columns.first + j, old[j]))
            continue;
        usual += pow(drift(inputs->dtype, depth) * peak + 2 * FLT_EPSILON * a * b + flushed, 2);
        worst += pow(FLT_EPSILON * (depth / 2 * peak + INSTRUCTION_TERMS * a * b), 2);
        sums += pow(old[j] + tile->sum[i][j], 2);
    }

    /* Equal terms all lose the same way. Allow for that too, up to the inputs' own tolerance. */
    double most = inputs->dtype == OVD_F32 ? 0 : dtype_tolerance(inputs->dtype) * sqrt(sums);
    return sqrt(usual) + (inputs->dtype == OVD_E4M3 ? most : fmin(sqrt(worst), most));
}
