/* The verdict `slower`, on made-up times. */
#include "daemon/roles/checked_run/speed.h"
#include "unit.h"

/* Times pairs until it has enough. `noise` multiplies the run whose bit is set by 50. */
static struct speed race(double kernel_us, double reference_us, unsigned kernel_noise,
                         unsigned reference_noise)
{
    struct speed speed = {0};

    do {
        speed.kernel_us[speed.pairs] = kernel_us * (kernel_noise >> speed.pairs & 1 ? 50 : 1);
        speed.reference_us[speed.pairs] =
            reference_us * (reference_noise >> speed.pairs & 1 ? 50 : 1);
        speed.pairs++;
    } while (speed_needs_more(&speed));
    return speed;
}

static bool is_slower(struct speed speed)
{
    return speed_judge(&speed).slower;
}

static void test_only_a_clear_loss_counts(void **state)
{
    (void)state;
    assert_false(is_slower(race(50, 100, 0, 0)));
    assert_false(is_slower(race(130, 100, 0, 0)));
    assert_false(is_slower(race(9, 2, 0, 0)));
    assert_true(is_slower(race(140, 100, 0, 0)));
}

static void test_one_quiet_run_clears_an_override(void **state)
{
    (void)state;
    for (int quiet = 0; quiet < SPEED_MAX_PAIRS; quiet++)
        assert_false(is_slower(race(100, 100, ~(1U << quiet), 0)));
}

static void test_a_disturbed_reference_clears_nothing(void **state)
{
    (void)state;
    assert_true(is_slower(race(300, 100, 0, 0x5555)));
}

static void test_a_loss_takes_more_pairs_and_slow_kernels_fewer(void **state)
{
    (void)state;
    assert_int_equal(race(50, 100, 0, 0).pairs, 5);
    assert_int_equal(race(500, 100, 0, 0).pairs, SPEED_MAX_PAIRS);
    assert_int_equal(race(5e5, 1e6, 0, 0).pairs, 2);
    assert_int_equal(race(5e6, 1e6, 0, 0).pairs, 5);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_only_a_clear_loss_counts),
        cmocka_unit_test(test_one_quiet_run_clears_an_override),
        cmocka_unit_test(test_a_disturbed_reference_clears_nothing),
        cmocka_unit_test(test_a_loss_takes_more_pairs_and_slow_kernels_fewer),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
