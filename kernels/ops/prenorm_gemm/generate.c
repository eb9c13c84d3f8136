/* Inputs for prenorm_gemm, and how far correct kernels differ on them. */
#include "kernels/check/random.h"
#include "kernels/contract/dtype.h"
#include "kernels/ops/prenorm_gemm/error_bound.h"

#define IMPULSES 8
#define FEW_COLUMNS 16

/* Rows of b differ little in scale, so that an error in any column shows in a row of out. */
void prenorm_gemm_generate(const struct ovd_problem *problem, const struct filler *filler,
                           uint64_t seed)
{
    const struct ovd_operand *a = &problem->operands[PRENORM_A], *b = &problem->operands[PRENORM_B];
    enum value_kind kind = round_value_kind(filler->round);

    if (values_are_integers(kind)) {
        struct random_integers integers = {
            kind == VALUES_LARGE   ? 0x1p16F
            : kind == VALUES_SMALL ? 0x1p-36F
                                   : 0x1p-4F,
            random_exact_levels(a->dtype, (double)ovd_columns(&a->layout)),
            .positive = kind == VALUES_ONE_SIGN};

        random_fill_integers(filler, a, seed, integers);
        random_fill_integers(filler, b, seed, integers);
    } else if (kind == VALUES_IMPULSES) {
        /* b has every bit that TF32 keeps, and no more, so these sums are exact too. */
        random_fill_impulses(filler, a, seed, (struct random_impulses){2, IMPULSES});
        random_fill_integers(filler, b, seed,
                             (struct random_integers){0x1p-11F, random_exact_levels(b->dtype, 1)});
    } else {
        random_fill(filler, a, seed,
                    (struct random_range){.radius = 2, .spread = 2, .extreme = 16});
        random_fill(filler, b, seed, (struct random_range){.radius = 1, .spread = 2, .extreme = 2});
    }
}

struct op_noise prenorm_gemm_noise(const struct ovd_problem *problem, int output, unsigned round)
{
    enum value_kind kind = round_value_kind(round);
    bool exact = kind >= VALUES_INTEGERS;
    int64_t k = ovd_columns(&problem->operands[PRENORM_A].layout);
    /* If the peak comes from few sums, they may all be small beside their errors. */
    bool has_few =
        kind == VALUES_EDGE_CASES || problem->operands[PRENORM_B].layout.size[0] < FEW_COLUMNS;

    if (output == PRENORM_SQR_SUM)
        return (struct op_noise){dtype_tolerance(OVD_F32) + (exact ? 0 : prenorm_drift(k))};
    if (exact)
        return (struct op_noise){.of_peak = dtype_tolerance(OVD_F32)};
    return (struct op_noise){.of_peak = dtype_tolerance(PRENORM_LIKE_TF32) * (has_few ? 4 : 1)};
}
