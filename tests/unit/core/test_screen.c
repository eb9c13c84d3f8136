/* Which rows the comparison with the reference flags, and which it lets by. */
#include "daemon/roles/backend/host_primitives.h"
#include "kernels/contract/dtype.h"
#include "kernels/contract/layout.h"
#include "unit.h"

#define ROWS 3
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

/* As bits. */
static int flagged_rows(void)
{
    uint8_t flags[ROWS] = {0};
    double tolerance = dtype_tolerance(OVD_BF16);
    bool any = host_primitives.compare(
        &(struct comparison){layout_contiguous(2, (long long[]){ROWS, COLUMNS}),
                             0,
                             ROWS,
                             {0, INT64_MAX},
                             OVD_BF16,
                             tolerance,
                             tolerance,
                             dtype_floor(OVD_BF16),
                             got,
                             expected,
                             flags});
    int rows = flags[0] | flags[1] << 1 | flags[2] << 2;

    assert_int_equal(any, rows != 0);
    return rows;
}

static void test_a_step_of_rounding_passes_even_alone_in_a_tile(void **state)
{
    (void)state;
    got[0][5]++;
    got[1][COLUMNS - 1]++;
    assert_int_equal(flagged_rows(), 0);
}

static void test_a_row_that_is_one_percent_off_is_flagged(void **state)
{
    (void)state;
    for (int i = 0; i < COMPARE_TILE_COLUMNS; i++)
        got[1][i] = ovd_to_bf16(ovd_from_bf16(got[1][i]) * 1.01F);
    assert_int_equal(flagged_rows(), 2);
}

static void test_only_non_finite_matches_non_finite(void **state)
{
    (void)state;
    got[0][0] = expected[1][0] = got[2][0] = ovd_to_bf16(NAN);
    expected[2][0] = ovd_to_bf16(INFINITY);
    assert_int_equal(flagged_rows(), 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_a_step_of_rounding_passes_even_alone_in_a_tile, set_up),
        cmocka_unit_test_setup(test_a_row_that_is_one_percent_off_is_flagged, set_up),
        cmocka_unit_test_setup(test_only_non_finite_matches_non_finite, set_up),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
