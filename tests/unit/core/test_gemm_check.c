/* grouped_gemm's check must find each wrong result, and pass each right one. */
#include <math.h>

#include "gemm_sample.h"
#include "ovd_half.h"

/* Checks with one element of a contiguous out changed, and then puts it back. */
static struct accuracy verify_with(const struct gemm_sample *sample, int64_t element, float added)
{
    int dtype = sample->call.problem.operands[GEMM_OUT].dtype;
    void *out = sample->data.now[GEMM_OUT];
    float was = ovd_load(dtype, out, element);

    ovd_store(dtype, out, element, was + added);
    struct accuracy accuracy = gemm_sample_verify(sample);
    ovd_store(dtype, out, element, was);
    return accuracy;
}

static void test_one_wrong_element_is_named(void **state)
{
    static const char *const FORMS[] = {"m", "k", "n", "batched", "k accumulate=yes"};
    char keys[SHAPE_TEXT_BYTES], expected[64];

    (void)state;
    for (size_t i = 0; i < sizeof FORMS / sizeof *FORMS; i++) {
        snprintf(keys, sizeof keys, "form=%s groups=5 m=70 n=136 k=50", FORMS[i]);
        struct gemm_sample sample = gemm_sample(keys, 0);
        const struct ovd_layout *out = &sample.call.problem.operands[GEMM_OUT].layout;
        int64_t last = ovd_rows(out) * ovd_columns(out) - 1;

        gemm_sample_run(&sample);
        assert_string_equal(gemm_sample_verify(&sample).first_wrong, "");
        for (int64_t element = 0; element <= last; element += last / 9) {
            snprintf(expected, sizeof expected, "element %d of out", (int)element);
            assert_contains(verify_with(&sample, element, 2).first_wrong, expected);
        }
        assert_true(verify_with(&sample, last, NAN).failed);
        gemm_sample_free(&sample);
    }
}

static void test_adding_twice_fails(void **state)
{
    struct gemm_sample sample = gemm_sample("m=40 n=40 k=40 accumulate=yes", 0);

    (void)state;
    gemm_sample_run(&sample);
    gemm_sample_run(&sample);
    assert_true(gemm_sample_verify(&sample).failed);
    gemm_sample_free(&sample);
}

static void test_padding_must_be_kept(void **state)
{
    struct gemm_sample sample = gemm_sample("form=masked groups=4 m=16 n=8 k=8", 0);

    (void)state;
    gemm_sample_run(&sample);
    assert_false(gemm_sample_verify(&sample).failed);
    assert_contains(verify_with(&sample, 2 * 16 * 8 - 1, 1).first_wrong, "row 15 of group 1");
    gemm_sample_free(&sample);
}

static void test_no_row_hides_from_a_sampled_check(void **state)
{
    struct gemm_sample sample = gemm_sample("form=batched groups=1 m=4096 n=4096 k=4096", 0);
    uint16_t *a = sample.data.now[GEMM_A];

    (void)state;
    /* With the identity for a, the answer is b. */
    memset(a, 0, sizeof *a * 4096 * 4096);
    for (int64_t i = 0; i < 4096; i++)
        a[i * 4097] = ovd_to_bf16(1);
    memcpy(sample.data.now[GEMM_OUT], sample.data.now[GEMM_B], sizeof *a * 4096 * 4096);

    struct accuracy right = gemm_sample_verify(&sample);
    assert_true(right.sampled && !right.failed);
    assert_contains(verify_with(&sample, 1234567, 2).first_wrong, "element 1234567 of out");
    assert_contains(verify_with(&sample, 7654321, NAN).first_wrong, "element 7654321 of out");
    gemm_sample_free(&sample);
}

/* Sums in fp32 and in order, as the least careful right kernel does, after rounding by `mask`. */
static void multiply_in_f32(const struct gemm_sample *sample, uint32_t mask)
{
    struct gemm gemm = gemm_of(&sample->call.problem);
    const float *a = sample->data.now[GEMM_A], *b = sample->data.now[GEMM_B];
    float *out = sample->data.now[GEMM_OUT];

    for (int64_t i = 0; i < gemm.m * gemm.n; i++) {
        out[i] = 0;
        for (int64_t k = 0; k < gemm.k; k++)
            out[i] += ovd_float_from_bits(ovd_float_to_bits(a[i / gemm.n * gemm.k + k]) & mask) *
                      b[k * gemm.n + i % gemm.n];
    }
}

static void test_long_and_cancelling_sums_pass(void **state)
{
    enum { K = 1 << 18 };
    struct gemm_sample sample = gemm_sample("form=batched groups=1 m=4 n=4 k=262144 dtype=f32", 0);
    float *a = sample.data.now[GEMM_A], *b = sample.data.now[GEMM_B];

    (void)state;
    multiply_in_f32(&sample, ~0U);
    assert_string_equal(gemm_sample_verify(&sample).first_wrong, "");

    /* The second half of each sum takes back all that the first has added. */
    for (int64_t i = 0; i < 4 * K / 2; i++) {
        float *term = &a[i / (K / 2) * K + i % (K / 2)];
        term[0] = fabsf(term[0]);
        term[K / 2] = -term[0];
        b[i] = b[i + 4 * K / 2] = fabsf(b[i]);
    }
    multiply_in_f32(&sample, ~0U);
    assert_string_equal(gemm_sample_verify(&sample).first_wrong, "");
    gemm_sample_free(&sample);
}

static void test_tf32_does_not_pass_for_f32(void **state)
{
    struct gemm_sample sample = gemm_sample("form=batched groups=1 m=8 n=64 k=8192 dtype=f32", 0);

    (void)state;
    multiply_in_f32(&sample, ~0x1fffU);
    assert_true(gemm_sample_verify(&sample).failed);
    gemm_sample_free(&sample);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_one_wrong_element_is_named),
        cmocka_unit_test(test_adding_twice_fails),
        cmocka_unit_test(test_padding_must_be_kept),
        cmocka_unit_test(test_no_row_hides_from_a_sampled_check),
        cmocka_unit_test(test_long_and_cancelling_sums_pass),
        cmocka_unit_test(test_tf32_does_not_pass_for_f32),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
