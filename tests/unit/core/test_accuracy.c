#include <math.h>

#include "example.h"
#include "kernels/check/accuracy.h"
#include "kernels/check/op_data.h"
#include "kernels/contract/plan.h"
#include "ovd_half.h"

#define M 300
#define N 2000

static float x[M][N], weight[N], y[M][N], rstd[M];
static float bias[N], residual[M][N], residual_out[M][N];
static const struct op_data DATA = {{x, weight, y, rstd, bias, residual, residual_out}};
static struct call call;

static int generate(void **state)
{
    (void)state;
    call = example("m=300 n=2000 dtype=f32");
    op_data_generate(&rms_norm_op, &call.problem, &DATA, 7);
    return 0;
}

static void run_reference(void)
{
    struct plan_memory memory = {{x, weight, y, rstd, bias, residual, residual_out}};
    union ovd_arg args[OVD_MAX_SLOTS];
    struct ovd_plan plan = {0};

    rms_norm_plan_host(&call.problem, &(struct ovd_target){0}, &plan);
    plan_bind(&plan.launches[0], &call.problem, &memory, args);
    rms_norm_host_reference(args);
}

static struct accuracy verify(void)
{
    struct accuracy accuracy = {0};

    rms_norm_op.verify(&call.problem, &DATA, &accuracy);
    return accuracy;
}

static void test_one_bad_element_cannot_hide(void **state)
{
    (void)state;
    run_reference();
    assert_false(verify().failed);

    y[M - 1][N - 1] += 0.001F;
    struct accuracy accuracy = verify();
    assert_true(accuracy_error(&accuracy) < accuracy.tolerance);
    assert_true(accuracy.failed);
    assert_contains(accuracy.first_wrong, "element 599999 of y");
}

static void test_a_stray_nan_fails(void **state)
{
    (void)state;
    run_reference();
    rstd[5] = NAN;
    assert_contains(verify().first_wrong, "element 5 of rstd");
}

static void test_awkward_rows_pass(void **state)
{
    (void)state;
    x[0][3] = NAN;
    x[1][3] = INFINITY;
    x[2][3] = 1e30F;
    memset(x[3], 0, sizeof x[3]);
    for (int i = 0; i < N; i++)
        x[4][i] = 1e-40F;
    for (int i = 0; i < 3; i++) {
        call.problem.scalars[RMS_NORM_EPS].value = (double[]){1e-6, 0, -0.5}[i];
        run_reference();
        assert_string_equal(verify().first_wrong, "");
    }
}

/* The tensors' room is for f32, so any dtype fits. */
static void run_example(const char *keys)
{
    call = example(keys);
    op_data_generate(&rms_norm_op, &call.problem, &DATA, 7);
    run_reference();
}

static void test_only_round_before_weight_loosens_an_f32_output(void **state)
{
    (void)state;
    run_example("m=9 n=2000 out_dtype=f32 weight_offset=1 round_before_weight=yes");
    assert_false(verify().failed);
    assert_true(verify().tolerance == 8e-3);

    call.problem.scalars[RMS_NORM_ROUND_BEFORE_WEIGHT].value = 0;
    assert_true(verify().failed);
    run_reference();
    assert_false(verify().failed);

    call.problem.scalars[RMS_NORM_ROUND_BEFORE_WEIGHT].value = 1;
    for (int i = 0; i < N; i++)
        y[8][i] *= 1.009F;
    assert_contains(verify().first_wrong, "of y");
}

/* In a row of one element, no other's error evens out two roundings that go the same way. */
static void test_two_roundings_pass(void **state)
{
    (void)state;
    run_example("m=60000 n=1 rstd=no eps=3 round_before_weight=yes");
    assert_string_equal(verify().first_wrong, "");
    call.problem.scalars[RMS_NORM_ROUND_BEFORE_WEIGHT].value = 0;
    assert_true(verify().failed);
}

static void test_rounding_to_f16_may_underflow_and_overflow(void **state)
{
    (void)state;
    run_example("m=9 n=2000 dtype=f16 out_dtype=f32 eps=1e14 round_before_weight=yes");
    assert_string_equal(verify().first_wrong, "");

    /* The eps cancels all but 1/40,000 of the mean, so that x * rstd is about 10^5. */
    run_example("m=1 n=262144 dtype=f16 weight=none out_dtype=f32 round_before_weight=yes");
    memset(x, 0, sizeof x);
    ovd_store(OVD_F16, x, 0, 512);
    call.problem.scalars[RMS_NORM_EPS].value = -0.999975;
    run_reference();
    assert_true(isinf(y[0][0]));
    assert_string_equal(verify().first_wrong, "");
}

static void test_residual_out_is_checked_even_where_y_is_not(void **state)
{
    (void)state;
    run_example("m=9 n=2000 dtype=f32 residual=yes");
    x[8][0] = 1e30F;
    run_reference();
    assert_string_equal(verify().first_wrong, "");
    residual_out[8][1999] = x[8][1999];
    assert_contains(verify().first_wrong, "element 17999 of residual_out");
}

static void test_a_bias_may_cancel_the_product_but_not_be_left_out(void **state)
{
    (void)state;
    run_example("m=1 n=2000 dtype=f32");
    for (int i = 0; i < N; i++)
        bias[i] = -y[0][i];
    call = example("m=1 n=2000 dtype=f32 bias=f32");

    /* A kernel that rounds the product first gets zeros, and the exact answers are not zero. */
    memset(y[0], 0, sizeof y[0]);
    assert_string_equal(verify().first_wrong, "");
    y[0][7] = -bias[7];
    assert_contains(verify().first_wrong, "element 7 of y");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_one_bad_element_cannot_hide, generate),
        cmocka_unit_test_setup(test_a_stray_nan_fails, generate),
        cmocka_unit_test_setup(test_awkward_rows_pass, generate),
        cmocka_unit_test(test_only_round_before_weight_loosens_an_f32_output),
        cmocka_unit_test(test_two_roundings_pass),
        cmocka_unit_test(test_rounding_to_f16_may_underflow_and_overflow),
        cmocka_unit_test(test_residual_out_is_checked_even_where_y_is_not),
        cmocka_unit_test(test_a_bias_may_cancel_the_product_but_not_be_left_out),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
