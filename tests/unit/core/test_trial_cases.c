/* Which cases a trial runs, and what its proof then covers. */
#include <math.h>

#include "daemon/children/proof_coverage.h"
#include "daemon/children/trial_cases.h"
#include "example.h"
#include "kernels/contract/layout.h"
#include "kernels/contract/resize.h"
#include "kernels/ops/grouped_gemm/grouped_gemm.h"

static struct trial_cases cases;
static struct proof_coverage coverage;
static unsigned case_count;

/* Passes every case of up to `most_tokens`, and checks that each is a valid call of the class. */
static void hold_trial(struct call requested, enum backend backend, int64_t most_tokens)
{
    struct shape shape = shape_of(&requested), class = shape_class(&shape);
    struct error err;

    coverage = (struct proof_coverage){0};
    case_count = 0;
    trial_cases_start(&cases, &requested, backend);
    do {
        struct call call = cases.current.call;

        assert_int_equal(call_check(&call, &err), 0);
        shape = shape_of(&call);
        assert_memory_equal(shape_class(&shape).values, class.values, sizeof class.values);
        if (resize_tokens(&call) > most_tokens) {
            trial_cases_too_large(&cases, false);
            continue;
        }
        case_count++;
        proof_coverage_add(&coverage, &call);
        trial_cases_passed(&cases, 1);
    } while (trial_cases_next(&cases));
}

static bool covers(struct call call)
{
    struct error err;

    assert_int_equal(call_check(&call, &err), 0);
    return proof_coverage_has(proof_coverage_message(&coverage), &call);
}

static void test_a_proof_covers_every_count_of_its_class(void **state)
{
    (void)state;
    for (const struct op *const *op = op_table; *op; op++) {
        for (const char *const *keys = (*op)->sample_shapes[BACKEND_CUDA]; *keys; keys++) {
            struct call call = example_of(*op, *keys), other;
            struct shape shape = shape_of(&call);
            struct value_range counts = shape_class_counts(&shape);

            hold_trial(call, BACKEND_CUDA, INT64_MAX);
            assert_true(covers(call));
            assert_true(coverage.arrangement_count < PROOF_COVERAGE_MAX_ARRANGEMENTS / 2);
            for (int64_t tokens = counts.min; tokens <= counts.max; tokens++) {
                if (resize_call(&call, tokens, &other) && !covers(other))
                    fail_msg("%s %s: not %lld tokens", (*op)->name, *keys, (long long)tokens);
            }
        }
    }
}

static void test_every_remainder_of_every_tile_runs(void **state)
{
    (void)state;
    hold_trial(example("m=8192 n=4096"), BACKEND_CUDA, INT64_MAX);
    for (int64_t tile = 2; tile <= 256; tile++) {
        bool seen[256] = {0};

        for (size_t i = 0; i < cases.count_count; i++)
            seen[cases.counts[i] % tile] = true;
        assert_null(memchr(seen, false, (size_t)tile));
    }
}

static void test_a_huge_call_gets_few_cases_but_both_edges(void **state)
{
    (void)state;
    hold_trial(example_of(&grouped_gemm_op, "groups=256 m=500000 n=4096 k=7168"), BACKEND_CUDA,
               INT64_MAX);
    assert_in_range(case_count, 8, 16);
    assert_int_equal(cases.least_tokens, 262145);
    assert_int_equal(cases.most_tokens, 524288);
}

static void test_a_proof_ends_where_the_cases_stopped_fitting(void **state)
{
    (void)state;
    hold_trial(example("m=2100 n=64"), BACKEND_HOST, 3000);
    assert_in_range(coverage.most_tokens, 2900, 3000);
    assert_true(covers(example("m=2900 n=64")));
    assert_false(covers(example("m=3001 n=64")));
}

static struct call with_eps(double eps)
{
    struct call call = example("m=100 n=64");

    call.problem.scalars[RMS_NORM_EPS].value = eps;
    return call;
}

static void test_scalars_are_covered_between_those_that_ran(void **state)
{
    (void)state;
    hold_trial(with_eps(1e-6), BACKEND_HOST, INT64_MAX);
    assert_true(covers(with_eps(1e-5)) && covers(with_eps(1e-8)));
    assert_false(covers(with_eps(0)) || covers(with_eps(-1e-6)) || covers(with_eps(100)) ||
                 covers(with_eps(NAN)));
    hold_trial(with_eps(100), BACKEND_HOST, INT64_MAX);
    assert_true(covers(with_eps(200)) && !covers(with_eps(201)));
    hold_trial(with_eps(NAN), BACKEND_HOST, INT64_MAX);
    assert_true(covers(with_eps(NAN)));
    assert_false(covers(with_eps(INFINITY)) || covers(with_eps(100)));
}

static struct call with_row_stride(int operand, int64_t stride)
{
    struct call call = example("m=100 n=64");

    call.problem.operands[operand].layout.stride[0] = stride;
    return call;
}

static void test_strides_are_covered_up_to_the_offsets_that_ran(void **state)
{
    (void)state;
    hold_trial(with_row_stride(RMS_NORM_X, 192), BACKEND_HOST, INT64_MAX);
    assert_true(covers(with_row_stride(RMS_NORM_X, 256)));
    assert_true(covers(with_row_stride(RMS_NORM_Y, 72)));
    assert_false(covers(with_row_stride(RMS_NORM_X, 1 << 20)));
    assert_false(covers(with_row_stride(RMS_NORM_X, 0)));
}

static void test_a_second_trial_adds_to_the_first(void **state)
{
    static struct proof_coverage first;

    (void)state;
    hold_trial(with_row_stride(RMS_NORM_X, 0), BACKEND_HOST, INT64_MAX);
    first = coverage;
    hold_trial(with_row_stride(RMS_NORM_X, 1 << 20), BACKEND_HOST, INT64_MAX);
    proof_coverage_merge(&coverage, proof_coverage_message(&first));
    assert_true(covers(with_row_stride(RMS_NORM_X, 0)));
    assert_true(covers(with_row_stride(RMS_NORM_X, 1 << 20)));
}

static void test_a_proof_with_no_coverage_covers_nothing(void **state)
{
    struct call call = example("m=0");
    Ovd__Coverage empty = OVD__COVERAGE__INIT;

    (void)state;
    assert_false(proof_coverage_has(NULL, &call) || proof_coverage_has(&empty, &call));
    hold_trial(call, BACKEND_HOST, INT64_MAX);
    assert_true(covers(call));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_proof_covers_every_count_of_its_class),
        cmocka_unit_test(test_every_remainder_of_every_tile_runs),
        cmocka_unit_test(test_a_huge_call_gets_few_cases_but_both_edges),
        cmocka_unit_test(test_a_proof_ends_where_the_cases_stopped_fitting),
        cmocka_unit_test(test_scalars_are_covered_between_those_that_ran),
        cmocka_unit_test(test_strides_are_covered_up_to_the_offsets_that_ran),
        cmocka_unit_test(test_a_second_trial_adds_to_the_first),
        cmocka_unit_test(test_a_proof_with_no_coverage_covers_nothing),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
