/* What every op in the table must keep to, whoever wrote it. */
#include "daemon/children/executor/task.h"
#include "kernels/contract/shape.h"
#include "unit.h"

static void test_names_fit_and_are_free(void **state)
{
    static const char *const POLICY_KEYS[] = {"op", "backend", "arch"};
    struct task task;

    (void)state;
    for (const struct op *const *row = op_table; *row; row++) {
        const struct op *op = *row;

        assert_in_range(strlen(op->name), 1, sizeof task.op - 1);
        for (int i = 0; i < op->operand_count; i++)
            assert_in_range(strlen(op->operands[i].name), 1,
                            sizeof task.problem.operands->name - 1);
        for (int i = 0; i < op->scalar_count; i++)
            assert_in_range(strlen(op->scalars[i].name), 1, sizeof task.problem.scalars->name - 1);
        for (int i = 0; i < 3; i++)
            assert_int_equal(op_attr_index(op, POLICY_KEYS[i]), -1);
    }
}

static void assert_pastes_back(const struct op *op, const char *keys)
{
    char shown[SHAPE_TEXT_BYTES], again[SHAPE_TEXT_BYTES];
    struct error err;
    struct call call;

    assert_int_equal(shape_example_text(op, keys, &call, &err), 0);
    struct shape shape = shape_of(&call);
    assert_int_equal(shape_example_text(op, shape_format(&shape, shown), &call, &err), 0);
    shape = shape_of(&call);
    assert_string_equal(shape_format(&shape, again), shown);
}

static void test_sample_shapes_paste_back(void **state)
{
    (void)state;
    for (const struct op *const *op = op_table; *op; op++) {
        assert_pastes_back(*op, "");
        for (int backend = 0; backend < BACKEND_COUNT; backend++) {
            for (const char *const *keys = (*op)->sample_shapes[backend]; *keys; keys++)
                assert_pastes_back(*op, *keys);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_names_fit_and_are_free),
        cmocka_unit_test(test_sample_shapes_paste_back),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
