/* grouped_gemm's keys, and the groups that it generates. */
#include <math.h>

#include "gemm_sample.h"
#include "kernels/contract/layout.h"

#define GROUPS 8
#define TOKENS 1000

static void test_keys_survive_a_round_trip(void **state)
{
    static const char *const FORMS[] = {"m", "k", "n", "batched", "masked"};
    static const char *const LAYOUTS[] = {"row", "column", "strided"};
    char keys[SHAPE_TEXT_BYTES], shown[SHAPE_TEXT_BYTES];

    (void)state;
    for (int i = 0; i < 5 * 27 * 4 * 2; i++) {
        int accumulate = i / 540;
        snprintf(keys, sizeof keys,
                 "form=%s groups=3 m=5 n=7 k=9 dtype=f16 scaling=none out_dtype=%s accumulate=%s "
                 "a_layout=%s b_layout=%s out_layout=%s align=%d out_align=%d",
                 FORMS[i % 5], accumulate ? "f32" : "f16", accumulate ? "yes" : "no",
                 LAYOUTS[i / 5 % 3], LAYOUTS[i / 15 % 3], LAYOUTS[i / 45 % 3], 2 << i / 135 % 4,
                 4 << i % 3);
        struct call call = example_of(&grouped_gemm_op, keys);
        struct shape shape = shape_of(&call);
        assert_string_equal(shape_format(&shape, shown), keys);
    }
}

static void test_class_rounds_what_the_groups_divide(void **state)
{
    static const char *const CASES[][2] = {
        {"form=m m=5 n=6 k=7", "m=8 n=6 k=7"},      {"form=k m=5 n=6 k=7", "m=5 n=6 k=8"},
        {"form=n m=5 n=6 k=7", "m=5 n=8 k=7"},      {"form=batched m=5 n=6 k=7", "m=8 n=6 k=7"},
        {"form=masked m=5 n=6 k=7", "m=8 n=6 k=7"},
    };
    char shown[SHAPE_TEXT_BYTES];

    (void)state;
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
        struct call call = example_of(&grouped_gemm_op, CASES[i][0]);
        struct shape shape = shape_of(&call), class = shape_class(&shape);
        assert_contains(shape_format(&class, shown), CASES[i][1]);
    }
}

static void test_every_seed_makes_awkward_groups(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 50; seed++) {
        struct gemm_sample sample = gemm_sample("groups=8 m=1000 n=1 k=1", seed);
        const int *offs = sample.data.now[GEMM_OFFS];
        int empty = 0, tiny = 0, unaligned = 0, large = 0;

        for (int group = 0; group < GROUPS; group++) {
            int size = offs[group] - (group ? offs[group - 1] : 0);
            assert_in_range(size, 0, TOKENS);
            empty += size == 0;
            tiny += size > 0 && size < 8;
            unaligned += offs[group] % 8 != 0;
            large += size > 2 * TOKENS / GROUPS;
        }
        assert_true(empty && tiny && unaligned && large);
        assert_int_equal(offs[GROUPS - 1] == TOKENS, seed % 2);
        gemm_sample_free(&sample);
    }
}

static void test_few_groups_still_do_most_of_the_work(void **state)
{
    char keys[SHAPE_TEXT_BYTES];

    (void)state;
    for (int i = 0; i < 4 * 14; i++) {
        int groups = 1 + i % 4;
        snprintf(keys, sizeof keys, "groups=%d m=1000 n=1 k=1", groups);
        struct gemm_sample sample = gemm_sample(keys, (uint64_t)i / 4);
        assert_in_range(((int *)sample.data.now[GEMM_OFFS])[groups - 1], 900, TOKENS);
        gemm_sample_free(&sample);
    }
}

static bool has_nan(const struct gemm_sample *sample, int operand)
{
    const float *values = sample->data.now[operand];
    bool found = false;

    for (int64_t i = 0; i < layout_span(&sample->call.problem.operands[operand].layout); i++)
        found |= isnan(values[i]);
    return found;
}

static void test_only_unread_scales_are_nan(void **state)
{
    static const struct {
        const char *form;
        bool nan_in_a, nan_in_b;
    } CASES[] = {{"m", true, false},       {"m scaling=row", true, false},
                 {"k", true, true},        {"k scaling=row", true, true},
                 {"n", false, true},       {"masked", true, false},
                 {"batched", false, false}};
    char keys[SHAPE_TEXT_BYTES];

    (void)state;
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
        snprintf(keys, sizeof keys, "form=%s dtype=e4m3 m=40 n=48 k=2100 out_dtype=f32",
                 CASES[i].form);
        struct gemm_sample sample = gemm_sample(keys, 0);

        gemm_sample_run(&sample);
        assert_int_equal(has_nan(&sample, GEMM_SCALE_A), CASES[i].nan_in_a);
        assert_int_equal(has_nan(&sample, GEMM_SCALE_B), CASES[i].nan_in_b);
        assert_false(has_nan(&sample, GEMM_OUT));
        gemm_sample_free(&sample);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_keys_survive_a_round_trip),
        cmocka_unit_test(test_class_rounds_what_the_groups_divide),
        cmocka_unit_test(test_every_seed_makes_awkward_groups),
        cmocka_unit_test(test_few_groups_still_do_most_of_the_work),
        cmocka_unit_test(test_only_unread_scales_are_nan),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
