#include <unistd.h>

#include "base/file.h"
#include "daemon/children/footprint.h"
#include "unit.h"

static bool read_and_close(int fd, struct footprint *footprint)
{
    assert_true(fd >= 0);

    bool found = footprint_read(fd, footprint);
    close(fd);
    return found;
}

static void test_it_travels_with_the_code(void **state)
{
    struct footprint given = {"a\nb", 255, 64, 60, SPILLS_SOME}, found;
    struct error err;

    (void)state;
    assert_true(read_and_close(footprint_attach("code", 4, &given, &err), &found));
    given.kernel[1] = '?';
    assert_memory_equal(&found, &given, sizeof given);
}

static void test_code_without_a_valid_one(void **state)
{
    static const char PLAIN[4096];
    struct footprint footprint = {0};
    struct error err;

    (void)state;
    assert_false(footprint_read(-1, &footprint));
    assert_false(read_and_close(file_from_memory(PLAIN, 4, &err), &footprint));
    assert_false(read_and_close(file_from_memory(PLAIN, sizeof PLAIN, &err), &footprint));
    assert_false(read_and_close(footprint_attach("code", 4, &(struct footprint){.spills = 9}, &err),
                                &footprint));
    memset(footprint.kernel, 'k', sizeof footprint.kernel);
    assert_false(read_and_close(footprint_attach("code", 4, &footprint, &err), &footprint));
}

static void test_printf_is_named_as_the_cause(void **state)
{
    struct footprint prints = {"k", 30, 16, .includes_printf = 1, .calls = FOOTPRINT_CALLS_PRINTF};
    struct failure failure;

    (void)state;
    assert_true(footprint_exceeds(&prints, 0, &failure));
    assert_contains(failure.detail, "calls printf");
    assert_null(strstr(failure.detail, "array"));

    failure_set(&failure, "slower", "it is slow");
    footprint_blame_printf(&(struct footprint){0}, &failure);
    assert_null(strstr(failure.detail, "printf"));
    footprint_blame_printf(&prints, &failure);
    assert_contains(failure.detail, "printf");
}

static void test_limit_covers_the_frame_and_the_spills(void **state)
{
    struct footprint array = {"k", 30, 256}, spills = {"k", 255, 64, 120, SPILLS_SOME};
    struct failure failure;

    (void)state;
    assert_false(footprint_exceeds(&(struct footprint){0}, 0, &failure));
    assert_false(footprint_exceeds(&array, 256, &failure));
    assert_true(footprint_exceeds(&array, 255, &failure));
    assert_string_equal(failure.reason, "local_memory");
    assert_contains(failure.detail, "256 bytes and no spills: most likely an array");
    assert_false(footprint_exceeds(&spills, 120, &failure));
    assert_true(footprint_exceeds(&spills, 119, &failure));
    assert_string_equal(failure.detail, "kernel k has 255 registers, a stack frame of 64 bytes and "
                                        "120 bytes of spills: register pressure; "
                                        "max_local_bytes is 119");
}

static void test_no_cause_is_guessed(void **state)
{
    struct footprint old = {"k", 32, 168, 0, SPILLS_UNKNOWN};
    struct failure failure;

    (void)state;
    assert_true(footprint_exceeds(&old, 0, &failure));
    assert_contains(failure.detail, "168 bytes and no record of whether it spills");
    old.stack_bytes = CUBIN_UNBOUNDED_STACK;
    assert_true(footprint_exceeds(&old, 1 << 20, &failure));
    assert_contains(failure.detail, "no bound: recursion");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_it_travels_with_the_code),
        cmocka_unit_test(test_code_without_a_valid_one),
        cmocka_unit_test(test_limit_covers_the_frame_and_the_spills),
        cmocka_unit_test(test_no_cause_is_guessed),
        cmocka_unit_test(test_printf_is_named_as_the_cause),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
