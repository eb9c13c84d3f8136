/*
 * A trial's rounds of data, compared with the reference and then with fp64 as a trial does, must
 * pass each correct kernel and find each small fault.
 */
#include <stdlib.h>

#include "base/alloc.h"
#include "base/array.h"
#include "daemon/roles/backend/host_compare.h"
#include "daemon/roles/checked_run/suspects.h"
#include "example.h"
#include "kernels/check/accuracy.h"
#include "kernels/check/op_data.h"
#include "kernels/check/random.h"
#include "kernels/contract/plan.h"
#include "model_kernels.h"

#define NORM (&rms_norm_op)
#define BACKWARD (&rms_norm_backward_op)
#define PRENORM (&prenorm_gemm_op)
#define GEMM (&grouped_gemm_op)

/* A round past the designed ones, such as each token count of a trial gets. */
#define LATER 100

struct run {
    struct call call;
    struct op_data data;
    struct plan_memory expected;
    uint8_t *flags[OVD_MAX_OPERANDS];
    unsigned round;
};

/* `spoil` may change the inputs, as a client's own data would differ. */
static struct run run_of(const struct op *op, const char *keys, unsigned round, enum fault fault,
                         void (*spoil)(const struct model *))
{
    struct run run = {example_of(op, keys), .round = round};
    const struct ovd_problem *problem = &run.call.problem;
    struct model model = {problem, run.data.now, fault};
    struct filler filler = random_host_filler(run.data.now);
    union ovd_arg args[OVD_MAX_SLOTS];
    struct ovd_plan plan = {0};

    for (int i = 0; i < op->operand_count; i++) {
        if (problem->operands[i].dtype)
            run.data.now[i] = alloc_zeroed(call_operand_bytes(&problem->operands[i]) + 1, 1);
    }
    filler.round = round;
    op->generate(problem, &filler, 1000 + round);
    if (spoil)
        spoil(&model);
    op_data_remember(op, problem, &run.data);
    for (int i = 0; i < op->operand_count; i++) {
        size_t bytes = call_operand_bytes(&problem->operands[i]);

        if (run.data.now[i])
            run.expected.operands[i] = memcpy(alloc_zeroed(bytes + 1, 1), run.data.now[i], bytes);
    }
    op->reference[BACKEND_HOST].plan(problem, &(struct ovd_target){0}, &plan);
    plan_bind(&plan.launches[0], problem, &run.expected, args);
    op->reference[BACKEND_HOST].host_kernel(args);
    model_run(op, &model);
    return run;
}

static void run_free(struct run *run)
{
    op_data_forget(&run->data);
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        free(run->data.now[i]);
        free(run->expected.operands[i]);
        free(run->flags[i]);
    }
}

/* Compares the outputs with the reference's. Returns whether any row is a suspect. */
static bool screen(struct run *run, struct accuracy_part *parts)
{
    const struct op *op = run->call.op;
    bool any = false;

    for (int i = 0; i < op->operand_count; i++) {
        const struct ovd_operand *output = &run->call.problem.operands[i];

        if (!op->operands[i].output || !output->dtype)
            continue;

        int64_t rows = ovd_rows(&output->layout);
        struct op_noise noise = op->noise(&run->call.problem, i, run->round);
        struct comparison comparison = {output->layout,
                                        0,
                                        rows,
                                        {0, INT64_MAX},
                                        output->dtype,
                                        .got = run->data.now[i],
                                        .expected = run->expected.operands[i]};

        comparison.flags = run->flags[i] = alloc_zeroed((size_t)rows, 1);
        suspects_set_margins(&comparison, noise);

        struct differences found = host_compare(&comparison);
        bool flips = suspects_flip_too_often(&comparison, noise, found);
        suspects_choose(comparison.flags, rows, flips);
        any |= flips || found.far_tiles;
        *parts++ = (struct accuracy_part){output, comparison.part, comparison.flags};
    }
    return any;
}

/* Checks every row, as `ovctl run --check` does. Returns whether a trial would check any. */
static bool assert_passes(const struct op *op, const char *keys, unsigned round,
                          void (*spoil)(const struct model *))
{
    struct run run = run_of(op, keys, round, NO_FAULT, spoil);
    struct accuracy_part parts[OVD_MAX_OPERANDS + 1] = {0};
    struct accuracy accuracy = {0};
    bool is_suspect = screen(&run, parts);

    op->verify(&run.call.problem, &run.data, &accuracy);
    if (accuracy.failed)
        fail_msg("%s %s, round %u: %s", op->name, keys, round, accuracy.first_wrong);
    run_free(&run);
    return is_suspect;
}

static const struct shape_case {
    const struct op *op;
    const char *keys;
} SHAPES[] = {
    {NORM, "m=8 n=4096"},
    {NORM, "m=1 n=7168 dtype=f16 weight=none"},
    {NORM, "m=40 n=300 dtype=f32 bias=f32 residual=yes eps=0.25"},
    {NORM, "m=30 n=1000 dtype=f16 residual=yes weight_offset=2.5 eps=1e-12"},
    {NORM, "m=30 n=1000 weight=f32 out_dtype=f32 round_before_weight=yes bias=bf16"},
    {NORM, "m=30 n=1000 dtype=f16 round_before_weight=yes weight_offset=-0.375"},
    {BACKWARD, "m=8 n=4096"},
    {BACKWARD, "m=300 n=70 dtype=f16 weight_offset=2.5 dresidual=yes dbias=f16"},
    {BACKWARD, "m=50 n=300 dtype=f32 weight=none dweight=f32 dbias=f32"},
    {PRENORM, "m=8 n=24 k=512"},
    {GEMM, "form=m groups=8 m=40 n=17 k=70 a_layout=column"},
    {GEMM, "form=k groups=3 m=3 n=16 k=600 dtype=f16 accumulate=yes"},
    {GEMM, "form=n groups=4 m=5 n=70 k=64 dtype=f32"},
    {GEMM, "form=masked groups=4 m=6 n=20 k=100 dtype=f16 b_layout=column"},
    {GEMM, "form=m groups=2 m=3 n=130 k=140 dtype=e4m3 b_layout=column"},
    {GEMM, "form=k groups=2 m=3 n=16 k=700 dtype=e4m3 out_dtype=f32"},
    {GEMM, "form=batched groups=2 m=4 n=16 k=700 dtype=e4m3 scaling=row accumulate=yes"},
};

static void test_correct_kernels_pass_and_are_seldom_suspects(void **state)
{
    int runs = 0, suspects = 0;

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(SHAPES); i++) {
        struct call call = example_of(SHAPES[i].op, SHAPES[i].keys);

        for (unsigned round = 0; round <= call.op->round_count(&call.problem); round++, runs++)
            suspects += assert_passes(call.op, SHAPES[i].keys, round, NULL);
    }
    assert_in_range(suspects, 0, runs / 50);
}

/* A row of a single element has no others to even out its error, and many sums cancel. */
static void test_correct_kernels_pass_in_narrow_and_long_shapes(void **state)
{
    static const struct shape_case EXTREMES[] = {
        {NORM, "m=2000 n=1 round_before_weight=yes weight_offset=yes bias=bf16"},
        {NORM, "m=1 n=70000 dtype=f32"},
        {BACKWARD, "m=30000 n=1 dtype=f16 dbias=f16"},
        {PRENORM, "m=500 n=1 k=24"},
        {GEMM, "form=batched groups=1 m=500 n=1 k=24 dtype=f16 accumulate=yes"},
        {GEMM, "form=batched groups=1 m=2 n=1 k=30000 out_dtype=f32"},
        {GEMM, "form=batched groups=1 m=100 n=1 k=300 dtype=e4m3 out_dtype=f32"},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(EXTREMES); i++) {
        for (unsigned round = 0; round < ROUNDS_OF_VALUES; round++)
            assert_passes(EXTREMES[i].op, EXTREMES[i].keys, round, NULL);
    }
}

static float constant;

/* Sets the first two operands, which are inputs in every op. */
static void make_constant(const struct model *model)
{
    for (int i = 0; i < 2; i++) {
        const struct ovd_operand *input = &model->problem->operands[i];

        for (int64_t at = 0; at < ovd_rows(&input->layout) * ovd_columns(&input->layout); at++)
            ovd_store(input->dtype, model->data[i], at, constant);
    }
}

/* An audit sees such data. Every addition then rounds the same way, and so does every output. */
static void test_correct_kernels_pass_on_constant_rows(void **state)
{
    static const struct shape_case LONG[] = {
        {NORM, "m=1 n=8192"},
        {NORM, "m=1 n=8192 dtype=f32"},
        {NORM, "m=1 n=4096 dtype=f16 round_before_weight=yes"},
        {BACKWARD, "m=1 n=16384 dtype=f16"},
        {BACKWARD, "m=4096 n=1"},
        {PRENORM, "m=1 n=1 k=7168"},
        {GEMM, "form=batched groups=1 m=1 n=1 k=7168 dtype=f16 out_dtype=f32"},
        {GEMM, "form=batched groups=1 m=1 n=1 k=7168"},
        {GEMM, "form=batched groups=1 m=1 n=1 k=7168 dtype=e4m3"},
    };

    (void)state;
    for (int draw = 0; draw < 30; draw++) {
        constant = 1 + random_uniform(7, (uint64_t)draw);
        for (size_t i = 0; i < ARRAY_COUNT(LONG); i++)
            assert_passes(LONG[i].op, LONG[i].keys, 0, make_constant);
    }
}

static bool is_found(const struct op *op, const char *keys, enum fault fault, unsigned round)
{
    struct run run = run_of(op, keys, round, fault, NULL);
    struct accuracy_part parts[OVD_MAX_OPERANDS + 1] = {0};
    struct accuracy accuracy = {.parts = parts};

    if (screen(&run, parts))
        op->verify(&run.call.problem, &run.data, &accuracy);
    run_free(&run);
    return accuracy.failed;
}

/* Each fault names a round that finds it. One that may be in any token count needs LATER. */
static void test_small_faults_are_found(void **state)
{
    static const struct {
        const struct op *op;
        const char *keys;
        enum fault fault;
        unsigned round;
    } CASES[] = {
        {NORM, "m=1 n=16 rstd=no", TRUNCATES, 0},
        {NORM, "m=1 n=4096 dtype=f16 rstd=no", TRUNCATES, LATER},
        {NORM, "m=16 n=4099 rstd=no", TRUNCATES_THE_LAST_COLUMN, LATER},
        {NORM, "m=4 n=8192 rstd=no", LOSES_THE_LAST_TERM, LATER},
        {NORM, "m=8 n=8192 rstd=no", LOSES_A_MIDDLE_TERM, LATER},
        {NORM, "m=1 n=262144 rstd=no", LOSES_THE_LAST_TERM, 3},
        {NORM, "m=4 n=16384 rstd=no", DIVIDES_BY_ONE_LESS, LATER},
        {NORM, "m=1 n=16384 dtype=f32", DIVIDES_BY_ONE_LESS, LATER},
        {NORM, "m=1 n=512 rstd=no", IS_HIGH_BY_A_THOUSANDTH, 0},
        {NORM, "m=1 n=512 rstd=no eps=1e-12", FIXES_EPS, LATER},
        {NORM, "m=1 n=512 rstd=no eps=1e-5", FIXES_EPS, LATER},
        {NORM, "m=1 n=512", SWAPS_ROUND_BEFORE_WEIGHT, 0},
        {NORM, "m=1 n=512 round_before_weight=yes", SWAPS_ROUND_BEFORE_WEIGHT, 0},
        {NORM, "m=1 n=512 dtype=f16 out_dtype=f32 round_before_weight=yes",
         SWAPS_ROUND_BEFORE_WEIGHT, 0},
        {NORM, "m=16 n=4096 residual=yes rstd=no", SQUARES_THE_UNROUNDED_SUM, 3},
        {NORM, "m=1 n=512 weight_offset=yes", ROUNDS_THE_FACTOR, 0},
        {NORM, "m=1 n=512 bias=bf16", ROUNDS_TWICE, 0},
        {NORM, "m=1 n=512", PASSES_THROUGH_F16, 5},
        {BACKWARD, "m=1 n=512 dweight=none", TRUNCATES, 0},
        {BACKWARD, "m=100000 n=8 dx=no", LOSES_THE_LAST_ROW, LATER},
        {BACKWARD, "m=4 n=8192", LOSES_A_MIDDLE_TERM, LATER},
        {BACKWARD, "m=1 n=262144", LOSES_THE_LAST_TERM, 3},
        {BACKWARD, "m=4 n=8192", DIVIDES_BY_ONE_LESS, 4},
        {BACKWARD, "m=1 n=512 dresidual=yes", ROUNDS_TWICE, 0},
        {BACKWARD, "m=1000 n=64 dx=no", ROUNDS_PARTIAL_SUMS, LATER},
        {PRENORM, "m=1 n=2 k=131072", LOSES_THE_LAST_TERM, LATER},
        {PRENORM, "m=4 n=1 k=28672", LOSES_A_MIDDLE_TERM, LATER},
        {PRENORM, "m=1 n=2 k=512", IS_HIGH_BY_A_THOUSANDTH, LATER},
        {PRENORM, "m=1 n=2 k=512", PASSES_THROUGH_F16, 6},
        {GEMM, "form=k groups=1 m=1 n=8 k=100000", LOSES_THE_LAST_TERM, LATER},
        {GEMM, "form=m groups=1 m=1 n=16 k=28672 dtype=e4m3", LOSES_A_MIDDLE_TERM, LATER},
        {GEMM, "form=m groups=1 m=1 n=16 k=7168 dtype=f16", TRUNCATES, LATER},
        {GEMM, "form=m groups=1 m=1 n=16 k=7168 dtype=e4m3", TRUNCATES, LATER},
        {GEMM, "form=m groups=1 m=2 n=32 k=7168 dtype=e4m3", IS_HIGH_BY_A_THOUSANDTH, LATER},
        {GEMM, "form=m groups=1 m=4 n=16 k=128 dtype=e4m3", TRUNCATES, 3},
        {GEMM, "form=m groups=1 m=4 n=16 k=64 out_dtype=f32", IS_HIGH_BY_A_THOUSANDTH, 0},
        {GEMM, "form=m groups=1 m=4 n=16 k=256", ROUNDS_PARTIAL_SUMS, LATER},
        {GEMM, "form=m groups=1 m=1 n=16 k=64", PASSES_THROUGH_F16, 5},
        {GEMM, "form=m groups=1 m=1 n=16 k=4096 dtype=e4m3 scaling=row", NEVER_PROMOTES, 4},
    };
    int missed = 0;

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++) {
        if (!is_found(CASES[i].op, CASES[i].keys, CASES[i].fault, CASES[i].round)) {
            print_error("%s %s: fault %d passes\n", CASES[i].op->name, CASES[i].keys,
                        CASES[i].fault);
            missed++;
        }
    }
    assert_int_equal(missed, 0);
}

/* Enough rows of impulses reach every column, and one row reaches both ends. */
static void test_impulses_cover_the_columns(void **state)
{
    enum { ROWS = 256, COLUMNS = 1000 };
    struct run run = run_of(NORM, "m=256 n=1000 dtype=f32", 3, NO_FAULT, NULL);
    const float(*x)[COLUMNS] = run.data.now[RMS_NORM_X];
    int total = 0;

    (void)state;
    assert_true(x[0][0] != 0 && x[0][COLUMNS - 1] != 0);
    for (int column = 0; column < COLUMNS; column++) {
        int count = 0;

        for (int row = 0; row < ROWS; row++)
            count += x[row][column] != 0;
        assert_true(count > 0);
        total += count;
    }
    assert_in_range(total, 4 * ROWS, 8 * ROWS + 1);
    run_free(&run);
}

static void test_a_single_row_gets_zeros_a_nan_and_an_infinity(void **state)
{
    bool has_zeros = false, has_nan = false, has_infinity = false;

    (void)state;
    for (unsigned round = 2; round < ROUNDS_OF_VALUES; round++) {
        struct run run = run_of(NORM, "m=1 n=1 dtype=f32", round, NO_FAULT, NULL);
        float x = *(float *)run.data.now[RMS_NORM_X];

        has_zeros |= x == 0;
        has_nan |= isnan(x) != 0;
        has_infinity |= isinf(x) != 0;
        run_free(&run);
    }
    assert_true(has_zeros && has_nan && has_infinity);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_correct_kernels_pass_and_are_seldom_suspects),
        cmocka_unit_test(test_correct_kernels_pass_in_narrow_and_long_shapes),
        cmocka_unit_test(test_correct_kernels_pass_on_constant_rows),
        cmocka_unit_test(test_small_faults_are_found),
        cmocka_unit_test(test_impulses_cover_the_columns),
        cmocka_unit_test(test_a_single_row_gets_zeros_a_nan_and_an_infinity),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
