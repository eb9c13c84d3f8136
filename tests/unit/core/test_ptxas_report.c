#include "daemon/children/ptxas_report.h"
#include "unit.h"

static void test_each_kernel_gets_its_own_figures(void **state)
{
    const char *log =
        "ptxas info    : 0 bytes gmem\n"
        "ptxas info    : Compiling entry function 'first' for 'sm_90a'\n"
        "ptxas info    : Function properties for first\n"
        "ptxas         .     64 bytes stack frame, 8 bytes spill stores, 12 bytes spill loads\n"
        "ptxas info    : Used 40 registers, used 0 barriers, 64 bytes cumulative stack size\n"
        "ptxas info    : Compiling entry function 'second' for 'sm_90a'\n"
        "ptxas         .     0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n"
        "ptxas info    : Used 128 registers, used 1 barriers, 256 bytes smem\n";
    struct kernel_resources kernel;

    (void)state;
    assert_true(ptxas_report_next(&log, &kernel));
    assert_string_equal(kernel.name, "first");
    assert_int_equal(kernel.registers, 40);
    assert_int_equal(kernel.stack_bytes, 64);
    assert_int_equal(kernel.spill_bytes, 8);
    assert_int_equal(kernel.shared_bytes, 0);
    assert_true(ptxas_report_next(&log, &kernel));
    assert_int_equal(kernel.registers, 128);
    assert_int_equal(kernel.shared_bytes, 256);
    assert_false(ptxas_report_next(&log, &kernel));
}

static void test_a_called_function_counts(void **state)
{
    const char *log = "ptxas info    : Compiling entry function 'caller' for 'sm_80'\n"
                      "    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n"
                      "ptxas info    : Used 26 registers\n"
                      "ptxas info    : Function properties for recursive\n"
                      "    56 bytes stack frame, 32 bytes spill stores, 32 bytes spill loads\n";
    struct kernel_resources kernel;

    (void)state;
    assert_true(ptxas_report_next(&log, &kernel));
    assert_int_equal(kernel.stack_bytes, 56);
    assert_int_equal(kernel.spill_bytes, 32);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_kernel_gets_its_own_figures),
        cmocka_unit_test(test_a_called_function_counts),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
