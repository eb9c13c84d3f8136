/* Which rows the comparison with the reference flags, and which it lets by. */
#include "daemon/roles/backend/host_compare.h"
#include "daemon/roles/checked_run/suspects.h"
#include "kernels/contract/layout.h"
#include "unit.h"

#define ROWS 30
#define COLUMNS (COMPARE_TILE_COLUMNS + 1)

static uint16_t got[ROWS][COLUMNS], expected[ROWS][COLUMNS];

static int set_up(void **state)
{
    (void)state;
    for (int i = 0; i < ROWS * COLUMNS; i++)
        ovd_store(OVD_BF16, expected, i, 2 + random_uniform(1, (uint64_t)i));
    memcpy(got, expected, sizeof got);
    return 0;
}

static const struct op_noise ROUNDED = {.relative = 1e-5}, EXACT = {.exact_share = 1};

/* The rows that would be checked against fp64, as bits. */
static int suspects_among(struct op_noise noise, struct offset_range part)
{
    uint8_t flags[ROWS] = {0};
    struct comparison comparison = {layout_contiguous(2, (long long[]){ROWS, COLUMNS}),
                                    0,
                                    ROWS,
                                    part,
                                    OVD_BF16,
                                    .got = got,
                                    .expected = expected,
                                    .flags = flags};
    int rows = 0;

    suspects_set_margins(&comparison, noise);

    struct differences found = host_compare(&comparison);
    suspects_choose(flags, ROWS, suspects_flip_too_often(&comparison, noise, found));
    for (int row = 0; row < ROWS; row++)
        rows |= (flags[row] != 0) << row;
    return rows;
}

static int suspects(struct op_noise noise)
{
    return suspects_among(noise, (struct offset_range){0, INT64_MAX});
}

static void test_a_few_flips_pass_unless_the_sums_are_exact(void **state)
{
    (void)state;
    got[0][5]++;
    got[1][9]--;
    assert_int_equal(suspects(ROUNDED), 0);
    assert_int_equal(suspects(EXACT), 3);
}

static void test_one_far_element_is_flagged_if_it_is_in_the_part(void **state)
{
    (void)state;
    got[0][5]++;
    got[2][COLUMNS - 1] += 3;
    assert_int_equal(suspects(ROUNDED), 4);
    assert_int_equal(suspects_among(ROUNDED, (struct offset_range){0, 3 * COLUMNS - 1}), 0);
}

static void test_a_small_element_cannot_hide_beside_a_large_one(void **state)
{
    (void)state;
    got[1][0] = expected[1][0] = ovd_to_bf16(1e9F);
    got[1][1] += 3;
    assert_int_equal(suspects(ROUNDED), 2);
    assert_int_equal(suspects((struct op_noise){.of_peak = 1e-5}), 0);
}

static void test_a_tile_with_many_flips_is_flagged(void **state)
{
    (void)state;
    for (int i = 1; i < COMPARE_TILE_COLUMNS; i += 3)
        got[1][i]--;
    assert_int_equal(suspects(ROUNDED), 2);
}

static void test_flips_at_the_ends_of_rows_count_apart(void **state)
{
    for (int column = 0; column < COLUMNS; column += COLUMNS / 2) {
        set_up(state);
        got[0][column]--;
        got[4][column]--;
        assert_int_equal(suspects(ROUNDED), column == COLUMNS / 2 ? 0 : 17);
    }
}

static void test_only_a_sample_of_rows_with_flips_is_checked(void **state)
{
    (void)state;
    for (int row = 0; row < ROWS; row++)
        got[row][7]++;

    int rows = suspects(ROUNDED);
    assert_int_equal(__builtin_popcount((unsigned)rows), 16);
    assert_true(rows >> (ROWS - 1));
}

static void test_only_non_finite_matches_non_finite(void **state)
{
    (void)state;
    got[0][0] = expected[1][0] = got[2][0] = ovd_to_bf16(NAN);
    expected[2][0] = ovd_to_bf16(INFINITY);
    assert_int_equal(suspects(ROUNDED), 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_a_few_flips_pass_unless_the_sums_are_exact, set_up),
        cmocka_unit_test_setup(test_one_far_element_is_flagged_if_it_is_in_the_part, set_up),
        cmocka_unit_test_setup(test_a_small_element_cannot_hide_beside_a_large_one, set_up),
        cmocka_unit_test_setup(test_a_tile_with_many_flips_is_flagged, set_up),
        cmocka_unit_test_setup(test_flips_at_the_ends_of_rows_count_apart, set_up),
        cmocka_unit_test_setup(test_only_a_sample_of_rows_with_flips_is_checked, set_up),
        cmocka_unit_test_setup(test_only_non_finite_matches_non_finite, set_up),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
