/* grouped_gemm's keys, and the groups that it generates. */
#include <limits.h>
#include <math.h>

#include "gemm_sample.h"
#include "kernels/contract/layout.h"
#include "kernels/ops/grouped_gemm/group_patterns.h"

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

/* What one round's bounds come to, once they are clamped. */
struct groups {
    int bounds[GEMM_MAX_GROUPS];
    int64_t sizes[GEMM_MAX_GROUPS], total;
};

static struct groups groups_of(int form, int64_t count, int64_t tokens, unsigned round,
                               uint64_t seed)
{
    struct gemm gemm = {form, .groups = count, .m = tokens, .n = 1, .k = 1, .bounds_stride = 1};
    struct groups groups = {0};
    long long cursor = 0;

    gemm_pattern_bounds(&gemm, round, seed, groups.bounds);
    for (int64_t i = 0; i < count; i++) {
        groups.sizes[i] = gemm_length(gemm_next_piece(&gemm, groups.bounds, i, &cursor).rows);
        groups.total += groups.sizes[i];
    }
    return groups;
}

static int64_t count_of_size(const struct groups *groups, int64_t first, int64_t end, int64_t size)
{
    int64_t count = 0;

    for (int64_t i = first; i < end; i++)
        count += groups->sizes[i] == size;
    return count;
}

/* A bit for each pattern that the groups have. */
static uint64_t patterns_in(const struct groups *groups, int64_t count, int64_t tokens)
{
    const int64_t *sizes = groups->sizes, last = count - 1;
    int64_t empty = count_of_size(groups, 0, count, 0);
    const bool has[] = {
        empty == count,
        empty < count && count_of_size(groups, 0, count / 2, 0) == count / 2,
        empty < count && count_of_size(groups, count / 2, count, 0) == count / 2,
        sizes[0] && sizes[last] && empty == count - 2,
        sizes[0] == tokens && empty == last,
        sizes[last] == tokens && empty == last,
        sizes[count / 2] && empty == last,
        count_of_size(groups, 0, count, 1) == count,
        sizes[0] > 1 && count_of_size(groups, 0, count, sizes[0]) == count,
        groups->total == tokens - 1,
        groups->total && groups->total < tokens / 4,
        groups->bounds[0] < 0,
        groups->bounds[last] == tokens + 1,
        groups->bounds[last] == INT_MAX,
        groups->bounds[count / 2] < groups->bounds[count / 2 - 1] / 2,
    };
    uint64_t bits = 0;

    for (size_t i = 0; i < sizeof has / sizeof *has; i++)
        bits = bits << 1 | has[i];
    for (int tile = 8; tile <= 256; tile *= 2) {
        for (int size = tile - 1; size <= tile + 1; size++)
            bits = bits << 1 | (count_of_size(groups, 0, count, size) > 0);
    }
    return bits;
}

static void test_the_rounds_have_every_pattern_whatever_the_seed(void **state)
{
    enum { PATTERNS = 15 + 3 * 6, MANY_TOKENS = 8192 };

    (void)state;
    for (int i = 0; i < 2 * 6 * 5; i++) {
        int form = i % 2 ? GEMM_FORM_MASKED : GEMM_FORM_M;
        int64_t count = 4 << 2 * (i / 2 % 6);
        uint64_t seen = 0;

        for (unsigned round = 2; round < GEMM_PATTERN_ROUNDS; round++) {
            struct groups groups = groups_of(form, count, MANY_TOKENS, round, (uint64_t)i + round);

            seen |= patterns_in(&groups, count, MANY_TOKENS);
        }
        assert_int_equal(seen, (UINT64_C(1) << PATTERNS) - 1);
    }
}

static void test_the_full_round_and_later_ones_use_every_token(void **state)
{
    (void)state;
    for (unsigned i = 0; i < 2000; i++) {
        int64_t count = 1 + i % 13, tokens = 1 + i % 301;
        struct groups full = groups_of(GEMM_FORM_M, count, tokens, FILLER_FULL_ROUND, i);

        assert_int_equal(full.total, tokens);
        assert_true(full.sizes[count - 1] && (full.sizes[0] || tokens < count));
        assert_int_equal(groups_of(GEMM_FORM_MASKED, count, tokens, FILLER_FULL_ROUND, i).total,
                         count * tokens);
        assert_int_equal(groups_of(GEMM_FORM_M, count, tokens, GEMM_PATTERN_ROUNDS + i, i).total,
                         tokens);
    }
}

/* A NaN in out would hide any error there. */
static void test_nans_outside_the_groups_reach_no_exact_result(void **state)
{
    static const char *const FORMS[] = {"m", "m scaling=row", "k", "k scaling=row", "n", "masked"};
    char keys[SHAPE_TEXT_BYTES];

    (void)state;
    for (unsigned i = 0; i < 6 * GEMM_PATTERN_ROUNDS; i++) {
        if (round_value_kind(i / 6) == VALUES_EDGE_CASES)
            continue;
        snprintf(keys, sizeof keys, "form=%s dtype=e4m3 groups=4 m=3 n=5 k=400 out_dtype=f32",
                 FORMS[i % 6]);

        struct gemm_sample sample = gemm_sample_in(i / 6, keys, i);
        gemm_sample_run(&sample);
        assert_false(has_nan(&sample, GEMM_OUT));
        gemm_sample_free(&sample);
    }
}

static void test_an_empty_group_has_nan_weights(void **state)
{
    struct gemm_sample sample = gemm_sample_in(2, "groups=8 m=100 n=4 k=1 dtype=f32", 0);
    const int *offs = sample.data.now[GEMM_OFFS];
    const float *b = sample.data.now[GEMM_B];

    (void)state;
    for (int i = 0; i < 8 * 4; i++)
        assert_int_equal(isnan(b[i]) != 0, offs[i / 4] == (i < 4 ? 0 : offs[i / 4 - 1]));
    gemm_sample_free(&sample);
}

static void test_offsets_with_gaps_are_stored(void **state)
{
    static int32_t values[3000], stored[3 * 3000];
    struct filler filler = random_host_filler((void *[]){stored});

    (void)state;
    for (int i = 0; i < 3000; i++)
        values[i] = i;
    random_store(&filler, &(struct ovd_operand){.dtype = OVD_I32, .layout = {1, {3000}, {3}}},
                 values);
    for (ptrdiff_t i = 0; i < 3000; i++)
        assert_int_equal(stored[3 * i], i);
    assert_int_equal(stored[3 * 3000 - 2], 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_keys_survive_a_round_trip),
        cmocka_unit_test(test_class_rounds_what_the_groups_divide),
        cmocka_unit_test(test_every_seed_makes_awkward_groups),
        cmocka_unit_test(test_few_groups_still_do_most_of_the_work),
        cmocka_unit_test(test_only_unread_scales_are_nan),
        cmocka_unit_test(test_the_rounds_have_every_pattern_whatever_the_seed),
        cmocka_unit_test(test_the_full_round_and_later_ones_use_every_token),
        cmocka_unit_test(test_nans_outside_the_groups_reach_no_exact_result),
        cmocka_unit_test(test_an_empty_group_has_nan_weights),
        cmocka_unit_test(test_offsets_with_gaps_are_stored),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
