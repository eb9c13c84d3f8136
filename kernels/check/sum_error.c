#include "kernels/check/sum_error.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* The worst case is allowed for if a sum has this many accumulators, up to this many terms each. */
#define ACCUMULATORS 8
#define RUN_TERMS 4096

/* A single accumulator that loses more than this is too coarse for its row. */
#define MAX_IN_ORDER_ERROR 2e-3

double lowest_bit(double value)
{
    double magnitude = fabs(value), without;
    uint64_t bits;

    memcpy(&bits, &magnitude, sizeof bits);
    if (bits % (UINT64_C(1) << (DBL_MANT_DIG - 1)) == 0)
        return magnitude;
    bits &= bits - 1;
    memcpy(&without, &bits, sizeof without);
    return magnitude - without;
}

void sum_terms_add(struct sum_terms *terms, double term)
{
    if (term == 0)
        return;

    double unit = lowest_bit(term);
    if (!terms->count++ || unit < terms->unit)
        terms->unit = unit;
    terms->magnitude += fabs(term);
}

bool sum_terms_exact(const struct sum_terms *terms)
{
    return !terms->count ||
           (terms->unit >= FLT_MIN && terms->magnitude < FLT_MAX / 2 &&
            (terms->count == 1 || terms->magnitude <= EXACT_SUM_LIMIT * terms->unit));
}

void square_sum_add(struct square_sum *sum, float value)
{
    sum_terms_add(&sum->terms, (double)value * value);
    sum->in_order += value * value;
}

/*
 * Equal terms all round one way, and small terms vanish beside a large one. The worst case of that
 * for a single accumulator would hide real errors, so this takes what one does lose on these terms.
 */
double square_sum_error(const struct square_sum *sum)
{
    if (sum_terms_exact(&sum->terms))
        return 0;
    return fmin(2 * fabs(sum->in_order / sum->terms.magnitude - 1), MAX_IN_ORDER_ERROR) +
           FP32_ROUNDING * fmin((double)sum->terms.count / ACCUMULATORS, RUN_TERMS);
}
