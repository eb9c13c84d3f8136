#include <math.h>

#include "example.h"
#include "kernels/accuracy.h"
#include "kernels/op_data.h"
#include "kernels/plan.h"

#define M 300
#define N 2000

static float x[M][N], weight[N], y[M][N], rstd[M];
static const struct op_data DATA = {{x, weight, y, rstd}};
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
    struct plan_memory memory = {{x, weight, y, rstd}};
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_one_bad_element_cannot_hide, generate),
        cmocka_unit_test_setup(test_a_stray_nan_fails, generate),
        cmocka_unit_test_setup(test_awkward_rows_pass, generate),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
