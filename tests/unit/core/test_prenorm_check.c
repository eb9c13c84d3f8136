/* prenorm_gemm's check must find each wrong result, and pass each right one. */
#include <math.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "example.h"
#include "kernels/check/accuracy.h"
#include "kernels/check/op_data.h"
#include "kernels/check/random.h"
#include "kernels/ops/prenorm_gemm/prenorm_gemm.h"
#include "ovd_half.h"

/* A contiguous call. */
struct sample {
    struct call call;
    struct op_data data;
    int64_t m, n, k;
    uint16_t *a;
    float *b, *out, *sqr_sum;
};

/* How a kernel works: what it adds to b's bits and then keeps, and the terms that it loses. */
struct kernel {
    uint32_t added, kept;
    int64_t lost;
};

static const struct kernel F32 = {0, ~0U}, TRUNCATING = {0, ~0x1fffU};
static const struct kernel ROUNDING = {0x1000, ~0x1fffU};

static struct sample sample_of(const char *keys, uint64_t seed, bool edge_cases)
{
    struct sample s = {example_of(&prenorm_gemm_op, keys)};
    const struct ovd_operand *operands = s.call.problem.operands;
    struct filler filler = random_host_filler(s.data.now);

    for (int i = 0; i < PRENORM_OPERANDS; i++)
        s.data.now[i] = alloc_zeroed(call_operand_bytes(&operands[i]), 1);
    filler.round = edge_cases;
    prenorm_gemm_op.generate(&s.call.problem, &filler, seed);
    s.m = operands[PRENORM_A].layout.size[0];
    s.n = operands[PRENORM_B].layout.size[0];
    s.k = operands[PRENORM_A].layout.size[1];
    s.a = s.data.now[PRENORM_A];
    s.b = s.data.now[PRENORM_B];
    s.out = s.data.now[PRENORM_OUT];
    s.sqr_sum = s.data.now[PRENORM_SQR_SUM];
    return s;
}

static void sample_free(const struct sample *s)
{
    for (int i = 0; i < PRENORM_OPERANDS; i++)
        free(s->data.now[i]);
}

/* As a tensor core adds. */
static float add_truncating(float sum, double terms)
{
    double exact = sum + terms;
    float nearest = (float)exact;

    return isfinite(exact) && fabsf(nearest) > fabs(exact) ? nextafterf(nearest, 0) : nearest;
}

static void run_row(const struct sample *s, struct kernel kernel, int64_t row)
{
    const uint16_t *a = s->a + row * s->k;

    s->sqr_sum[row] = 0;
    for (int64_t i = 0; i < s->k; i++)
        s->sqr_sum[row] += ovd_from_bf16(a[i]) * ovd_from_bf16(a[i]);
    for (int64_t j = 0; j < s->n; j++) {
        float sum = 0;
        for (int64_t first = kernel.lost; first < s->k; first += 8) {
            double terms = 0;
            for (int64_t i = first; i < first + 8; i++) {
                uint32_t bits = ovd_float_to_bits(s->b[j * s->k + i]) + kernel.added;
                terms += (double)ovd_from_bf16(a[i]) * ovd_float_from_bits(bits & kernel.kept);
            }
            sum = add_truncating(sum, terms);
        }
        s->out[row * s->n + j] = sum;
    }
}

static struct accuracy verify(const struct sample *s)
{
    struct accuracy accuracy = {0};

    prenorm_gemm_verify(&s->call.problem, &s->data, &accuracy);
    return accuracy;
}

static struct accuracy run(const struct sample *s, struct kernel kernel)
{
    for (int64_t row = 0; row < s->m; row++)
        run_row(s, kernel, row);
    return verify(s);
}

static void assert_right_kernels_pass(const struct sample *s)
{
    assert_string_equal(run(s, F32).first_wrong, "");
    assert_string_equal(run(s, TRUNCATING).first_wrong, "");
    assert_string_equal(run(s, ROUNDING).first_wrong, "");
}

/* With one column, many sums cancel to nearly nothing. */
static void test_right_kernels_pass(void **state)
{
    static const char *const SHAPES[] = {"m=20000 n=1 k=8", "m=2000 n=1 k=1024", "m=30 n=70 k=64",
                                         "m=14 n=24 k=28672", "m=7 n=1 k=500000"};

    (void)state;
    for (size_t i = 0; i < sizeof SHAPES / sizeof *SHAPES; i++) {
        for (uint64_t seed = 0; seed < 3; seed++) {
            struct sample s = sample_of(SHAPES[i], seed, seed > 0);
            assert_right_kernels_pass(&s);
            sample_free(&s);
        }
    }
}

static void test_a_sum_that_lies_wholly_in_the_bits_that_tf32_drops_passes(void **state)
{
    struct sample s = sample_of("m=1 n=1 k=4096", 0, false);

    (void)state;
    for (int64_t i = 0; i < s.k; i++) {
        s.a[i] = ovd_to_bf16(1);
        s.b[i] = i % 2 ? -1 : 1 + 0x1.8p-11F;
    }
    assert_right_kernels_pass(&s);
    sample_free(&s);
}

static void test_sums_that_overflow_on_the_way_pass(void **state)
{
    struct sample s = sample_of("m=1 n=1 k=64", 0, false);

    (void)state;
    for (int64_t i = 0; i < s.k; i++) {
        s.a[i] = ovd_to_bf16(0x1p63F);
        s.b[i] = i < s.k / 2 ? 0x1p63F : -0x1p63F;
    }
    s.out[0] = s.sqr_sum[0] = INFINITY;
    assert_string_equal(verify(&s).first_wrong, "");
    sample_free(&s);
}

static void test_b_in_bf16_fails(void **state)
{
    struct sample s = sample_of("m=64 k=1024", 0, false);

    (void)state;
    assert_contains(run(&s, (struct kernel){0x8000, ~0xffffU}).first_wrong, "of out");
    sample_free(&s);
}

static void test_a_few_lost_terms_of_a_long_sum_fail(void **state)
{
    struct sample s = sample_of("m=1 k=28672", 0, false);

    (void)state;
    assert_contains(run(&s, (struct kernel){0, ~0U, .lost = 8}).first_wrong, "of out");
    assert_false(run(&s, F32).failed);
    s.sqr_sum[0] *= 1 - 16.0F / (float)s.k;
    assert_contains(verify(&s).first_wrong, "element 0 of sqr_sum");
    sample_free(&s);
}

static void test_a_sampled_check_finds_any_bad_row(void **state)
{
    struct sample s = sample_of("m=2048 n=64 k=4096", 0, false);
    uint8_t flags[2048] = {0};
    char expected[64];

    (void)state;
    struct accuracy right = run(&s, TRUNCATING);
    assert_true(right.sampled && !right.failed);
    for (int64_t row = 0; row < s.m; row += 401) {
        s.out[row * s.n + 5] += 10;
        snprintf(expected, sizeof expected, "element %d of out", (int)(row * s.n + 5));
        assert_contains(verify(&s).first_wrong, expected);
        run_row(&s, TRUNCATING, row);
    }

    /* The screen cannot see a second NaN in a row, but the caller's flags make up for that. */
    s.b[0] = NAN;
    for (int64_t row = 0; row < s.m; row++)
        s.out[row * s.n] = NAN;
    assert_false(verify(&s).failed);
    for (int64_t row = 0; row < s.m; row += 401) {
        s.out[row * s.n + 1] = NAN;
        flags[row] = 1;

        struct accuracy_part parts[2] = {
            {&s.call.problem.operands[PRENORM_OUT], {0, s.m * s.n}, flags}};
        struct accuracy flagged = {.parts = parts};
        prenorm_gemm_verify(&s.call.problem, &s.data, &flagged);
        assert_true(flagged.failed);
        run_row(&s, TRUNCATING, row);
    }
    sample_free(&s);
}

static void test_a_narrowed_reference_writes_its_parts_and_few_other_rows(void **state)
{
    const struct op_reference *reference = &prenorm_gemm_op.reference[BACKEND_HOST];
    struct sample s = sample_of("m=100 n=24 k=64", 1, false);
    const struct offset_range parts[PRENORM_OPERANDS] = {
        [PRENORM_OUT] = {40 * 24 + 23, 50 * 24 + 1}, [PRENORM_SQR_SUM] = {45, 55}};
    struct ovd_plan plan = {0};
    union ovd_arg args[PRENORM_ROWS_SLOT + 2];

    (void)state;
    reference->plan(&s.call.problem, NULL, &plan);
    reference->narrow(&s.call.problem, parts, &plan);
    for (ptrdiff_t i = 0; i < PRENORM_OPERANDS; i++) {
        args[2 * i].pointer = s.data.now[i];
        args[2 * i + 1].layout = &s.call.problem.operands[i].layout;
    }
    for (int i = PRENORM_ROWS_SLOT; i < PRENORM_ROWS_SLOT + 2; i++)
        args[i].integer = plan.launches[0].slots[i].value;
    reference->host_kernel(args);
    for (int64_t row = 0; row < s.m; row++) {
        assert_int_equal(s.sqr_sum[row] != 0, row >= 40 && row < 55);
        assert_int_equal(s.out[row * s.n + 23] != 0, row >= 40 && row < 55);
    }
    sample_free(&s);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_right_kernels_pass),
        cmocka_unit_test(test_a_sum_that_lies_wholly_in_the_bits_that_tf32_drops_passes),
        cmocka_unit_test(test_sums_that_overflow_on_the_way_pass),
        cmocka_unit_test(test_b_in_bf16_fails),
        cmocka_unit_test(test_a_few_lost_terms_of_a_long_sum_fail),
        cmocka_unit_test(test_a_sampled_check_finds_any_bad_row),
        cmocka_unit_test(test_a_narrowed_reference_writes_its_parts_and_few_other_rows),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
