/* rms_norm_backward's check must find each wrong result, and pass each right one. */
#include <math.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "kernels/check/accuracy.h"
#include "kernels/check/op_data.h"
#include "kernels/check/random.h"
#include "kernels/contract/call.h"
#include "kernels/contract/shape.h"
#include "kernels/ops/rms_norm_backward/rms_norm_backward.h"
#include "ovd_half.h"
#include "unit.h"

enum fault { NONE, SUMS_SKIP_A_ROW, DOT_SKIPS_HALF, SUMS_IN_BF16 };

/* Contiguous, and with every operand. */
static struct call call;
static struct op_data data;
static int64_t m, n;

static int release(void **state)
{
    (void)state;
    for (int i = 0; i < BACKWARD_OPERANDS; i++)
        free(data.now[i]);
    data = (struct op_data){0};
    return 0;
}

static void make(const char *keys, bool edge_cases, uint64_t seed)
{
    char all[SHAPE_TEXT_BYTES];
    struct error err;

    release(NULL);
    snprintf(all, sizeof all, "%s dresidual=yes dbias=f32", keys);
    assert_int_equal(shape_example_text(&rms_norm_backward_op, all, &call, &err), 0);
    for (int i = 0; i < BACKWARD_OPERANDS; i++)
        data.now[i] = alloc_zeroed(call_operand_bytes(&call.problem.operands[i]) + 1, 1);
    m = ovd_rows(&call.problem.operands[BACKWARD_X].layout);
    n = ovd_columns(&call.problem.operands[BACKWARD_X].layout);

    struct filler filler = random_host_filler(data.now);
    filler.round = edge_cases;
    rms_norm_backward_op.generate(&call.problem, &filler, seed);
}

static float get(int operand, int64_t at)
{
    return ovd_load(call.problem.operands[operand].dtype, data.now[operand], at);
}

static void set(int operand, int64_t at, float value)
{
    ovd_store(call.problem.operands[operand].dtype, data.now[operand], at, value);
}

/* A kernel with one fp32 accumulator for each sum, the least accurate that is allowed. */
static void run(enum fault fault)
{
    for (int64_t row = 0; row < m; row++) {
        float rstd = get(BACKWARD_RSTD, row), dot = 0;

        for (int64_t i = 0, at = row * n; i < (fault == DOT_SKIPS_HALF ? n / 2 : n); i++, at++)
            dot += get(BACKWARD_DY, at) * get(BACKWARD_WEIGHT, i) * get(BACKWARD_X, at);
        for (int64_t i = 0, at = row * n; i < n; i++, at++)
            set(BACKWARD_DX, at,
                rstd * get(BACKWARD_DY, at) * get(BACKWARD_WEIGHT, i) -
                    get(BACKWARD_X, at) * (rstd * rstd * rstd * dot / (float)n) +
                    get(BACKWARD_DRESIDUAL, at));
    }
    for (int64_t i = 0; i < n; i++) {
        int held = fault == SUMS_IN_BF16 ? OVD_BF16 : OVD_F32;
        float weight = 0, bias = 0;

        for (int64_t row = 0; row < m - (fault == SUMS_SKIP_A_ROW); row++) {
            float dy = get(BACKWARD_DY, row * n + i), x = get(BACKWARD_X, row * n + i);
            weight = ovd_round(held, weight + dy * x * get(BACKWARD_RSTD, row));
            bias += dy;
        }
        set(BACKWARD_DWEIGHT, i, weight);
        set(BACKWARD_DBIAS, i, bias);
    }
}

/* `wrong` is part of the complaint, or "" if there should be none. */
static void assert_verdict(const char *wrong)
{
    struct accuracy accuracy = {0};

    rms_norm_backward_verify(&call.problem, &data, &accuracy);
    if (*wrong ? !strstr(accuracy.first_wrong, wrong) : accuracy.failed)
        fail_msg("m=%lld n=%lld: expected '%s', got '%s'", (long long)m, (long long)n, wrong,
                 accuracy.first_wrong);
}

static void test_plain_fp32_passes(void **state)
{
    static const char *const SHAPES[] = {
        "m=300 n=1 dtype=f32",
        "m=300 n=1 dtype=f16",
        "m=50 n=2",
        "m=33 n=257 dtype=f16",
        "m=100000 n=3 dtype=f32",
        "m=3 n=65537 dtype=f32",
        "m=1 n=5 dtype=f32",
        "m=0 n=5",
    };

    (void)state;
    for (size_t i = 0; i < sizeof SHAPES / sizeof *SHAPES; i++) {
        for (uint64_t seed = 0; seed < 8; seed++) {
            make(SHAPES[i], seed > 0, seed);
            run(NONE);
            assert_verdict("");
        }
    }
}

static void test_equal_terms_may_drift_and_cancel(void **state)
{
    (void)state;
    for (int cancel = 0; cancel < 2; cancel++) {
        make("m=4096 n=4 dtype=f32", false, 1);
        for (int64_t at = 0; at < m * n; at++)
            set(BACKWARD_DY, at, cancel && at >= m * n / 2 ? -0.3F : 0.3F);
        run(NONE);
        assert_verdict("");
    }
}

/* The gradient of the sum of y's squares, for which dx is nothing but rounding. */
static void test_dx_may_cancel_entirely(void **state)
{
    (void)state;
    make("m=4 n=4096 dtype=f32", false, 1);
    for (int64_t at = 0; at < m * n; at++) {
        set(BACKWARD_X, at, copysignf(1 / get(BACKWARD_RSTD, at / n), get(BACKWARD_X, at)));
        set(BACKWARD_DY, at, get(BACKWARD_X, at) / get(BACKWARD_WEIGHT, at % n));
        set(BACKWARD_DRESIDUAL, at, 0);
    }
    run(NONE);
    assert_verdict("");
}

static void test_sums_may_overflow_and_underflow(void **state)
{
    static const float SCALES[] = {1e38F, 1e-42F};

    (void)state;
    for (int i = 0; i < 2; i++) {
        make("m=64 n=300 dtype=f32", false, 1);
        for (int64_t at = 0; at < m * n; at++)
            set(BACKWARD_DY, at, get(BACKWARD_DY, at) * SCALES[i]);
        run(NONE);
        assert_verdict("");
    }
}

static void test_one_wrong_element_is_named(void **state)
{
    static const struct {
        int operand;
        float added;
        int64_t at;
        const char *words;
    } CASES[] = {
        {BACKWARD_DX, 0.25F, 1234567, "element 1234567 of dx"},
        {BACKWARD_DX, NAN, 2000 * 1000 - 1, "element 1999999 of dx"},
        {BACKWARD_DWEIGHT, 8, 999, "element 999 of dweight"},
        {BACKWARD_DBIAS, 0.1F, 300, "element 300 of dbias"},
    };

    (void)state;
    make("m=2000 n=1000", false, 1);
    run(NONE);
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
        float was = get(CASES[i].operand, CASES[i].at);
        set(CASES[i].operand, CASES[i].at, was + CASES[i].added);
        assert_verdict(CASES[i].words);
        set(CASES[i].operand, CASES[i].at, was);
    }
}

static void test_a_row_left_out_of_the_sums_is_found(void **state)
{
    static const char *const SHAPES[] = {"m=8192 n=64", "m=262144 n=8 dweight=f32"};

    (void)state;
    for (int i = 0; i < 2; i++) {
        make(SHAPES[i], false, 1);
        run(SUMS_SKIP_A_ROW);
        assert_verdict("of dweight");
    }
}

static void test_sums_held_in_bf16_are_found(void **state)
{
    (void)state;
    make("m=256 n=64", false, 1);
    run(SUMS_IN_BF16);
    assert_verdict("of dweight");
}

static void test_awkward_rows_show_a_wrong_mean_in_a_long_row(void **state)
{
    (void)state;
    make("m=14 n=262144", true, 1);
    run(DOT_SKIPS_HALF);
    assert_verdict("of dx");
}

static void test_generated_inputs_give_finite_f16_results(void **state)
{
    (void)state;
    make("m=262144 n=2 dtype=f16", false, 1);
    run(NONE);
    for (int64_t at = 0; at < m * n; at++)
        assert_true(isfinite(get(BACKWARD_DX, at)) && isfinite(get(BACKWARD_DWEIGHT, at % n)));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_plain_fp32_passes),
        cmocka_unit_test(test_equal_terms_may_drift_and_cancel),
        cmocka_unit_test(test_dx_may_cancel_entirely),
        cmocka_unit_test(test_sums_may_overflow_and_underflow),
        cmocka_unit_test(test_one_wrong_element_is_named),
        cmocka_unit_test(test_a_row_left_out_of_the_sums_is_found),
        cmocka_unit_test(test_sums_held_in_bf16_are_found),
        cmocka_unit_test(test_awkward_rows_show_a_wrong_mean_in_a_long_row),
        cmocka_unit_test(test_generated_inputs_give_finite_f16_results),
    };

    return cmocka_run_group_tests(tests, NULL, release);
}
