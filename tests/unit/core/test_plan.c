#include "example.h"
#include "kernels/contract/plan.h"

static struct ovd_plan plan;
static struct ovd_launch *launch;

static int begin_plan(void **state)
{
    (void)state;
    plan = (struct ovd_plan){0};
    launch = ovd_launch(&plan, "kernel", 1, 32);
    return 0;
}

static void assert_refused(const char *why)
{
    struct error err;

    assert_int_equal(plan_check(&plan, &rms_norm_op, BACKEND_CUDA, &err), ERR_INVALID);
    assert_contains(err.message, why);
    begin_plan(NULL);
}

static void test_names_cannot_become_flags(void **state)
{
    (void)state;
    ovd_define(&plan, "N -include /etc/passwd", 1);
    assert_refused("not an identifier");
    memset(launch->kernel, 'k', sizeof launch->kernel);
    assert_refused("not an identifier");
}

static void test_limits(void **state)
{
    (void)state;
    for (int i = 0; i <= OVD_MAX_SLOTS; i++)
        ovd_pass_integer(launch, i);
    assert_refused("33 arguments is over the limit");
    for (int i = 0; i < OVD_MAX_LAUNCHES; i++)
        ovd_launch(&plan, "more", 1, 1);
    assert_refused("5 launches is over the limit");
    plan.launch_count = 0;
    assert_refused("neither declines nor launches");
    launch->grid[0] = 0;
    assert_refused("empty grid");
}

static void test_slots_must_name_something(void **state)
{
    struct call call = example("");

    (void)state;
    ovd_pass_scalar(launch, &call.problem, "epsilon");
    assert_refused("argument 1 of kernel");
    ovd_pass_workspace(launch, 1);
    assert_refused("argument 1 of kernel");
    ovd_pass(launch, OVD_SLOT_TENSOR, rms_norm_op.operand_count);
    assert_refused("argument 1 of kernel");
}

static void test_binding(void **state)
{
    struct call call = example("weight=none eps=0.25");
    char x, workspace[16];
    struct plan_memory memory = {{&x}, workspace};
    union ovd_arg args[OVD_MAX_SLOTS];
    struct error err;

    (void)state;
    plan.workspace_bytes = sizeof workspace;
    ovd_pass_tensor(launch, ovd_operand(&call.problem, "x"));
    ovd_pass_tensor(launch, ovd_operand(&call.problem, "weight"));
    ovd_pass_layout(launch, ovd_operand(&call.problem, "y"));
    ovd_pass_scalar(launch, &call.problem, "eps");
    ovd_pass_workspace(launch, 8);
    assert_int_equal(plan_check(&plan, &rms_norm_op, BACKEND_CUDA, &err), 0);
    plan_bind(launch, &call.problem, &memory, args);
    assert_ptr_equal(args[0].pointer, &x);
    assert_null(args[1].pointer);
    assert_int_equal(args[2].layout->size[1], 4096);
    assert_true(args[3].scalar == 0.25F);
    assert_ptr_equal(args[4].pointer, workspace + 8);
}

static void pass_all_but(const struct call *call, const char *name)
{
    begin_plan(NULL);
    for (int i = 0; i < call->op->operand_count; i++) {
        const struct ovd_operand *operand = &call->problem.operands[i];

        ovd_pass_layout(launch, operand);
        if (strcmp(operand->name, name) != 0)
            ovd_pass_tensor(launch, ovd_operand(&call->problem, operand->name));
    }
    plan_decline_if_partial(&plan, call->op, &call->problem);
}

static void test_a_plan_that_leaves_out_a_tensor_declines(void **state)
{
    struct call call = example("bias=f32 residual=yes");

    (void)state;
    pass_all_but(&call, "");
    assert_string_equal(plan.declined, "");
    for (int i = 0; i < call.op->operand_count; i++) {
        pass_all_but(&call, call.op->operands[i].name);
        assert_contains(plan.declined, call.op->operands[i].name);
    }
}

static void test_a_plan_need_not_pass_what_no_kernel_could_use(void **state)
{
    static const char *const CASES[][2] = {{"", "bias"},
                                           {"in_place=yes", "x"},
                                           {"in_place=yes", "y"},
                                           {"m=0", "weight"},
                                           {"m=0", "y"}};

    (void)state;
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
        struct call call = example(CASES[i][0]);

        pass_all_but(&call, CASES[i][1]);
        assert_string_equal(plan.declined, "");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_names_cannot_become_flags, begin_plan),
        cmocka_unit_test_setup(test_limits, begin_plan),
        cmocka_unit_test_setup(test_slots_must_name_something, begin_plan),
        cmocka_unit_test_setup(test_binding, begin_plan),
        cmocka_unit_test(test_a_plan_that_leaves_out_a_tensor_declines),
        cmocka_unit_test(test_a_plan_need_not_pass_what_no_kernel_could_use),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
