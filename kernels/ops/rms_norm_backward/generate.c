/*
 * Inputs for rms_norm_backward, and how far correct kernels differ on them. rstd is drawn
 * independently of x. So u = x * rstd stays near unit size, which keeps the results within f16.
 * Rows of dy differ little in scale, so that each counts in dweight and dbias.
 *
 * In a long row of random signs, the term mean(g * u) is a small part of dx (g is as in exact.c).
 * It is a large part where x, dy and the weight have one sign, and all of it beside an impulse.
 */
#include <math.h>

#include "base/array.h"
#include "kernels/check/random.h"
#include "kernels/check/sum_error.h"
#include "kernels/contract/dtype.h"
#include "kernels/ops/rms_norm_backward/rms_norm_backward.h"

#define IMPULSES 8

/* Among integers, rstd is 1 to 3 halves, and a weight of one sign 1 to 12 eighths. */
#define RSTD_LEVELS 3
#define WEIGHT_LEVELS 12

/* An offset up to this size is taken off the weight, so that their sum stays near 1. */
#define MAX_OFFSET 4

static void fill_weight(const struct ovd_problem *problem, const struct filler *filler,
                        uint64_t seed)
{
    const struct ovd_operand *weight = &problem->operands[BACKWARD_WEIGHT];
    double offset = problem->scalars[BACKWARD_WEIGHT_OFFSET].value;
    enum value_kind kind = round_value_kind(filler->round);
    float centre = kind == VALUES_EDGE_CASES ? 0.5F : 1;

    centre -= fabs(offset) <= MAX_OFFSET ? (float)offset : 0;
    if (kind == VALUES_ONE_SIGN)
        random_fill_integers(filler, weight, seed,
                             (struct random_integers){0.125F, WEIGHT_LEVELS, .positive = true});
    else
        random_fill(filler, weight, seed, (struct random_range){centre, 0.75F, .spread = 1});
}

/* The largest sizes of dy and of x, as powers of two. */
struct sizes {
    float dy, x;
};

static struct sizes sizes_for(const struct ovd_operand *x, enum value_kind kind)
{
    bool narrow = x->dtype == OVD_F16;

    if (kind == VALUES_LARGE)
        return narrow ? (struct sizes){0x1p3F, 0x1p15F} : (struct sizes){0x1p20F, 0x1p20F};
    if (kind == VALUES_SMALL)
        return (struct sizes){narrow ? 0x1p-12F : 0x1p-30F, 0x1p-10F};
    /* Sums of one sign grow with the rows, and must still fit in f16. */
    if (kind == VALUES_ONE_SIGN)
        return (struct sizes){1 / random_power_above((double)ovd_rows(&x->layout) / 0x1p14), 2};
    return (struct sizes){1, 2};
}

/* dweight and dbias are exact. With one sign, where the weight has integers too, so is the mean. */
static void fill_integers(const struct ovd_problem *problem, const struct filler *filler,
                          uint64_t seed, enum value_kind kind)
{
    const struct ovd_operand *operands = problem->operands, *x = &operands[BACKWARD_X];
    bool positive = kind == VALUES_ONE_SIGN;
    double across = positive ? (double)ovd_columns(&x->layout) * WEIGHT_LEVELS : 0;
    int levels =
        random_exact_levels(x->dtype, RSTD_LEVELS * fmax((double)ovd_rows(&x->layout), across));
    float unit = 1 / random_power_above(levels);
    struct sizes sizes = sizes_for(x, kind);

    random_fill_integers(filler, &operands[BACKWARD_DY], seed,
                         (struct random_integers){unit * sizes.dy, levels, positive});
    random_fill_integers(filler, x, seed,
                         (struct random_integers){unit * sizes.x, levels, positive});
    random_fill_integers(filler, &operands[BACKWARD_RSTD], seed,
                         (struct random_integers){1 / sizes.x, RSTD_LEVELS, .positive = true});
    random_fill(filler, &operands[BACKWARD_DRESIDUAL], seed,
                (struct random_range){.radius = sizes.dy / sizes.x, .spread = 4});
}

/* All terms are positive, so that a sum of a few does not cancel to nothing but rounding. */
static void fill_impulses(const struct ovd_problem *problem, const struct filler *filler,
                          uint64_t seed)
{
    const struct ovd_operand *operands = problem->operands;
    double rows = (double)ovd_rows(&operands[BACKWARD_X].layout);
    float radius = 1 / random_power_above(rows / 0x1p13);

    random_fill_impulses(filler, &operands[BACKWARD_DY], seed,
                         (struct random_impulses){radius, IMPULSES, .positive = true});
    random_fill(filler, &operands[BACKWARD_X], seed, (struct random_range){2, 1, .spread = 1});
    random_fill(filler, &operands[BACKWARD_RSTD], seed,
                (struct random_range){1, 0.5F, .spread = 1});
    random_fill_impulses(filler, &operands[BACKWARD_DRESIDUAL], seed,
                         (struct random_impulses){radius, IMPULSES, .positive = true});
}

void rms_norm_backward_generate(const struct ovd_problem *problem, const struct filler *filler,
                                uint64_t seed)
{
    static const struct random_range RANGES[] = {
        [BACKWARD_DY] = {.radius = 1, .spread = 2, .extreme = 16},
        [BACKWARD_X] = {.radius = 3, .spread = 3, .extreme = 2},
        [BACKWARD_RSTD] = {.centre = 1, .radius = 0.5F, .spread = 1},
        [BACKWARD_DRESIDUAL] = {.radius = 1, .spread = 4, .extreme = 16},
    };
    enum value_kind kind = round_value_kind(filler->round);

    fill_weight(problem, filler, seed);
    if (values_are_integers(kind)) {
        fill_integers(problem, filler, seed, kind);
    } else if (kind == VALUES_IMPULSES) {
        fill_impulses(problem, filler, seed);
    } else {
        for (size_t i = 0; i < ARRAY_COUNT(RANGES); i++) {
            if (i != BACKWARD_WEIGHT)
                random_fill(filler, &problem->operands[i], seed, RANGES[i]);
        }
    }
}

struct op_noise rms_norm_backward_noise(const struct ovd_problem *problem, int output,
                                        unsigned round)
{
    const struct ovd_layout *x = &problem->operands[BACKWARD_X].layout;
    enum value_kind kind = round_value_kind(round);
    double terms = (double)(output == BACKWARD_DX ? ovd_columns(x) : ovd_rows(x));
    double tolerance = dtype_tolerance(OVD_F32), drift = FP32_ROUNDING * sqrt(terms);

    if (output == BACKWARD_DX)
        return (struct op_noise){tolerance, tolerance / 4 + (kind < VALUES_INTEGERS ? drift : 0)};
    if (values_are_integers(kind))
        return (struct op_noise){.of_peak = tolerance / 4, .exact_share = 1};
    return (struct op_noise){.of_peak = tolerance + drift};
}
