/* Which code a GPU gets. The scenario suite reads real binaries. */
#include "daemon/registry/binary.h"
#include "fixture.h"

#define CODE(number, letter)               \
    {                                      \
        .sm = (number), .suffix = (letter) \
    }
#define PTX(number, letter)                             \
    {                                                   \
        .ptx = true, .sm = (number), .suffix = (letter) \
    }

static void test_what_fits(void **state)
{
    static const struct {
        struct binary_image image;
        int sm;
        bool fits;
    } CASES[] = {
        {CODE(80, ""), 80, true},    {CODE(80, ""), 89, true},     {CODE(86, ""), 80, false},
        {CODE(89, ""), 90, false},   {CODE(90, "a"), 90, true},    {CODE(100, "a"), 103, false},
        {CODE(100, "f"), 103, true}, {CODE(100, "f"), 120, false}, {PTX(75, ""), 120, true},
        {PTX(90, ""), 89, false},    {PTX(90, "a"), 90, true},     {PTX(90, "a"), 100, false},
        {PTX(100, "f"), 103, true},  {PTX(100, "f"), 120, false},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++) {
        struct binary binary = {{CASES[i].image}, 1};
        if ((binary_choose(&binary, CASES[i].sm) != NULL) != CASES[i].fits)
            fail_msg("case %zu", i);
    }
}

static void test_nearest_machine_code_comes_first(void **state)
{
    static const struct binary BINARY = {
        {PTX(89, ""), CODE(86, ""), CODE(80, ""), CODE(90, "a"), CODE(90, ""), PTX(80, "")}, 6};

    (void)state;
    assert_ptr_equal(binary_choose(&BINARY, 80), &BINARY.images[2]);
    assert_ptr_equal(binary_choose(&BINARY, 89), &BINARY.images[1]);
    assert_ptr_equal(binary_choose(&BINARY, 90), &BINARY.images[3]);
    assert_ptr_equal(binary_choose(&BINARY, 100), &BINARY.images[0]);
}

static void test_refusal(void **state)
{
    struct binary binary = {{PTX(90, ""), CODE(86, ""), CODE(100, "a")}, 3};
    struct override override = {.source = "k.fatbin"};
    struct failure failure;

    (void)state;
    assert_false(binary_refuses(&override, 90, false, &failure));
    override.binary = &binary;
    assert_false(binary_refuses(&override, 89, false, &failure));
    assert_false(binary_refuses(&override, 90, true, &failure));
    assert_true(binary_refuses(&override, 90, false, &failure));
    assert_contains(failure.detail, "; allow_ptx");
    assert_true(binary_refuses(&override, 80, true, &failure));
    assert_string_equal(failure.reason, "no_native_code");
    assert_string_equal(
        failure.detail,
        "k.fatbin has no machine code for sm_80: it holds sm_86, sm_100a, PTX for compute_90");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_what_fits),
        cmocka_unit_test(test_nearest_machine_code_comes_first),
        cmocka_unit_test(test_refusal),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
