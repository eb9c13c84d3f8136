#include "example.h"

static void assert_shape(const struct shape *shape, const char *expected)
{
    char text[SHAPE_TEXT_BYTES];

    assert_string_equal(shape_format(shape, text), expected);
}

static void test_defaults(void **state)
{
    struct shape shape = example_shape("DTYPE=torch.float16 rstd=false");

    (void)state;
    assert_shape(&shape, "m=64 n=4096 dtype=f16 weight=f16 rstd=no layout=contiguous align=16");
}

static void test_every_class_can_be_pasted_back(void **state)
{
    static const char *const LAYOUTS[] = {"contiguous", "sliced", "strided"};
    static const char *const WEIGHTS[] = {"none", "f32", "bf16"};
    char keys[SHAPE_TEXT_BYTES];

    (void)state;
    for (int i = 0; i < 3 * 3 * 4 * 2; i++) {
        snprintf(keys, sizeof keys, "m=5 n=%d dtype=bf16 weight=%s rstd=yes layout=%s align=%d",
                 i / 36 ? 64 : 7, WEIGHTS[i % 3], LAYOUTS[i / 3 % 3], 2 << i / 9 % 4);
        struct shape shape = example_shape(keys);
        assert_shape(&shape, keys);
    }
}

static void test_class_rounds_only_the_rows(void **state)
{
    static const int64_t CASES[][2] = {{0, 0}, {1, 1}, {2, 2}, {3, 4}, {4096, 4096}, {4097, 8192}};
    struct shape shape = example_shape("n=100");

    (void)state;
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
        shape.values[0] = CASES[i][0];
        struct shape class = shape_class(&shape);
        assert_int_equal(class.values[0], CASES[i][1]);
        assert_int_equal(class.values[1], 100);
    }
}

static void test_bad_keys_name_the_cause(void **state)
{
    static const char *const CASES[][2] = {
        {"rows=3", "no key 'rows': expected m, n"},
        {"m=1 M=2", "given twice"},
        {"m", "not KEY=VALUE"},
        {"n=-1", "n: '-1' is not a whole number"},
        {"dtype=int8", "not one of f32, f16, bf16"},
        {"align=12", "power of two"},
        {"dtype=f32 align=2", "less than one f32 element"},
        {"weight=f16", "in its dtype or f32"},
        {"eps=small", "not a number"},
        {"m=9223372036854775807 n=9223372036854775807 layout=strided", "2^48"},
    };
    struct call call;
    struct error err;

    (void)state;
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
        assert_int_not_equal(shape_example_text(&rms_norm_op, CASES[i][0], &call, &err), 0);
        assert_contains(err.message, CASES[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_defaults),
        cmocka_unit_test(test_every_class_can_be_pasted_back),
        cmocka_unit_test(test_class_rounds_only_the_rows),
        cmocka_unit_test(test_bad_keys_name_the_cause),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
