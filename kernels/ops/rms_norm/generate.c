/* Inputs for rms_norm, and how far correct kernels differ on them. */
#include <math.h>

#include "kernels/check/random.h"
#include "kernels/check/sum_error.h"
#include "kernels/contract/dtype.h"
#include "kernels/ops/rms_norm/rms_norm.h"

#define IMPULSES 8

/* The largest size of an integer, unless the round has large or small values. */
#define RADIUS 4

/* At this many halvings of RADIUS, f16 still holds every integer exactly. */
#define MAX_HALVINGS 12

/* Rows differ in scale down to where eps is a few percent of mean(h²), so a wrong eps shows. */
static int halvings_for(double eps)
{
    return (int)fmax(fmin(log2(RADIUS / sqrt(30 * fabs(eps))), MAX_HALVINGS), 2);
}

static struct random_integers integers_for(const struct ovd_problem *problem, enum value_kind kind)
{
    const struct ovd_operand *x = &problem->operands[RMS_NORM_X];
    /* A residual doubles h, and so makes its squares four times as large. */
    double terms =
        (double)ovd_columns(&x->layout) * (problem->operands[RMS_NORM_RESIDUAL].dtype ? 4 : 1);
    int levels = random_exact_levels(x->dtype, terms);
    float unit = 1 / random_power_above(levels);
    bool narrow = x->dtype == OVD_F16;

    if (kind == VALUES_LARGE)
        return (struct random_integers){unit * (narrow ? 0x1p14F : 0x1p40F), levels};
    if (kind == VALUES_SMALL)
        return (struct random_integers){narrow ? 0x1p-24F : unit * 0x1p-30F, levels};
    return (struct random_integers){unit * RADIUS, levels, .positive = kind == VALUES_ONE_SIGN,
                                    .halvings = halvings_for(problem->scalars[RMS_NORM_EPS].value)};
}

/* Fills x or the residual. Rows differ in scale, so a kernel that mixes them up cannot pass. */
static void fill_rows(const struct ovd_problem *problem, const struct filler *filler, uint64_t seed,
                      const struct ovd_operand *operand)
{
    enum value_kind kind = round_value_kind(filler->round);

    if (values_are_integers(kind))
        random_fill_integers(filler, operand, seed, integers_for(problem, kind));
    else if (kind == VALUES_IMPULSES)
        random_fill_impulses(filler, operand, seed, (struct random_impulses){RADIUS, IMPULSES});
    else /* The square of an extreme value overflows f16, and a tiny one's is lost beside eps. */
        random_fill(filler, operand, seed,
                    (struct random_range){.radius = 8, .spread = 64, .extreme = 2048});
}

/* The weight and the bias always have full precision, so that y's rounding is tested. */
void rms_norm_generate(const struct ovd_problem *problem, const struct filler *filler,
                       uint64_t seed)
{
    const struct ovd_operand *operands = problem->operands;
    enum value_kind kind = round_value_kind(filler->round);
    /* A weight that gets an offset is stored about 1 lower, as Gemma's is. */
    int centre =
        (kind != VALUES_EDGE_CASES) - (problem->scalars[RMS_NORM_WEIGHT_OFFSET].value != 0);
    float scale = kind == VALUES_LARGE && operands[RMS_NORM_X].dtype != OVD_F16 ? 0x1p20F : 1;

    fill_rows(problem, filler, seed, &operands[RMS_NORM_X]);
    fill_rows(problem, filler, seed, &operands[RMS_NORM_RESIDUAL]);
    random_fill(filler, &operands[RMS_NORM_BIAS], seed,
                (struct random_range){.radius = scale, .spread = 1});
    random_fill(filler, &operands[RMS_NORM_WEIGHT], seed,
                (struct random_range){(float)centre * scale, 0.75F * scale, .spread = 1});
}

struct op_noise rms_norm_noise(const struct ovd_problem *problem, int output, unsigned round)
{
    const struct ovd_operand *x = &problem->operands[RMS_NORM_X];
    enum value_kind kind = round_value_kind(round);
    double n = (double)ovd_columns(&x->layout);
    struct op_noise noise = {dtype_tolerance(OVD_F32)};

    if (output == RMS_NORM_RESIDUAL_OUT)
        return (struct op_noise){.exact_share = 1};
    if (kind < VALUES_INTEGERS)
        noise.relative += FP32_ROUNDING * sqrt(n);
    if (output == RMS_NORM_RSTD)
        return noise;
    /* The bias may cancel the product. So may the offset, in a kernel that multiplies it out. */
    if (problem->operands[RMS_NORM_BIAS].dtype ||
        problem->scalars[RMS_NORM_WEIGHT_OFFSET].value != 0)
        noise.of_peak = noise.relative / 4;
    /* Small values leave rstd at 1/sqrt(eps), a round number, so many products are near a tie. */
    if (kind == VALUES_SMALL)
        noise.relative = fmax(noise.relative, dtype_step(x->dtype) / 4);
    if (kind == VALUES_IMPULSES)
        noise.exact_share = fmax(1 - IMPULSES / n, 0);
    if (problem->scalars[RMS_NORM_ROUND_BEFORE_WEIGHT].value != 0)
        noise.rounded_to = x->dtype;
    return noise;
}
