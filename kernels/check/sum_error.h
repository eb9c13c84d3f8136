/*
 * Decides from a sum's own terms what fp32 may lose in it. Many sums lose nothing in any order, and
 * a check can then hold a kernel to the exact answer.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The relative error of one operation in fp32. */
#define FP32_ROUNDING 0x1p-24

/*
 * Integers add up exactly while their magnitudes total no more than this. It is one bit less than
 * fp32 has, which leaves room for tensor cores, and for factors that a kernel splits in two.
 */
#define EXACT_SUM_LIMIT 0x1p23

/* Describes the terms that are not zero. Starts as zeros. */
struct sum_terms {
    int64_t count;
    double magnitude; /* the sum of their absolute values */
    double unit;      /* the largest power of two that divides them all */
};

/* The largest power of two that divides a finite value. */
double lowest_bit(double value);

void sum_terms_add(struct sum_terms *terms, double term);

/* Whether no addition rounds, in any order. Once false, it stays so as terms are added. */
bool sum_terms_exact(const struct sum_terms *terms);

/* Starts as zeros. */
struct square_sum {
    struct sum_terms terms;
    float in_order; /* the total that a single fp32 accumulator gets */
};

void square_sum_add(struct square_sum *sum, float value);

/* The relative error to allow in the total for its additions. */
double square_sum_error(const struct square_sum *sum);
