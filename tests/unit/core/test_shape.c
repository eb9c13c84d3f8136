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
    assert_shape(&shape, "m=64 n=4096 dtype=f16 weight=f16 rstd=no layout=contiguous align=16 "
                         "out_dtype=f16 weight_offset=no round_before_weight=no "
                         "bias=none residual=no in_place=no");
}

static void test_every_class_can_be_pasted_back(void **state)
{
    static const char *const LAYOUTS[] = {"contiguous", "sliced", "strided"};
    static const char *const WEIGHTS[] = {"none", "f32", "bf16"};
    char keys[SHAPE_TEXT_BYTES];

    (void)state;
    for (int i = 0; i < 3 * 3 * 4 * 2 * 8; i++) {
        snprintf(keys, sizeof keys,
                 "m=5 n=%d dtype=bf16 weight=%s rstd=yes layout=%s align=%d "
                 "out_dtype=%s weight_offset=%s round_before_weight=%s bias=none residual=no "
                 "in_place=no",
                 i / 36 % 2 ? 64 : 7, WEIGHTS[i % 3], LAYOUTS[i / 3 % 3], 2 << i / 9 % 4,
                 i / 72 % 2 ? "f32" : "bf16", op_flag_words[i % 3 && i / 144 % 2],
                 op_flag_words[i / 288]);
        struct shape shape = example_shape(keys);
        assert_shape(&shape, keys);
    }
}

static void test_each_way_of_writing_in_place_can_be_pasted_back(void **state)
{
    static const char *const ENDINGS[] = {
        "bias=f32 residual=no in_place=yes", "bias=bf16 residual=yes in_place=no",
        "bias=none residual=yes in_place=yes", "bias=none residual=yes in_place=x",
        "bias=f32 residual=yes in_place=residual"};
    char keys[SHAPE_TEXT_BYTES];

    (void)state;
    for (size_t i = 0; i < sizeof ENDINGS / sizeof *ENDINGS; i++) {
        snprintf(keys, sizeof keys,
                 "m=5 n=64 dtype=bf16 weight=f32 rstd=yes layout=sliced align=4 out_dtype=bf16 "
                 "weight_offset=no round_before_weight=no %s",
                 ENDINGS[i]);
        struct shape shape = example_shape(keys);
        assert_shape(&shape, keys);
    }
}

static void test_an_offset_is_a_number_in_a_call_and_a_flag_in_a_pattern(void **state)
{
    static const struct {
        char *key;
        double value;
    } CASES[] = {{"weight_offset=no", 0},
                 {"weight_offset=0.0", 0},
                 {"weight_offset=yes", 1},
                 {"weight_offset=1", 1},
                 {"Weight_Offset=-0.25", -0.25}};
    int attr = op_attr_index(&rms_norm_op, "weight_offset");
    struct shape pattern;
    struct error err;

    (void)state;
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
        struct call call = example(CASES[i].key);
        assert_true(call.problem.scalars[RMS_NORM_WEIGHT_OFFSET].value == CASES[i].value);
        assert_int_equal(shape_of(&call).values[attr], CASES[i].value != 0);
    }
    assert_int_equal(shape_parse_pattern(&rms_norm_op, &CASES[3].key, 1, &pattern, &err), 0);
    assert_shape(&pattern, "weight_offset=yes");
    assert_int_not_equal(shape_parse_pattern(&rms_norm_op, &CASES[4].key, 1, &pattern, &err), 0);
    assert_contains(err.message, "not one of no, yes");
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

static void test_a_range_or_a_list_gives_its_representative(void **state)
{
    static const char *const CASES[][2] = {
        {"m=65..128", "m=128"},     {"m=4096..", "m=4096"},    {"m=..64", "m=64"},
        {"m=500../128", "m=512"},   {"m=1..100/24", "m=96"},   {"m=0..", "m=1"},
        {"m=100,65..128", "m=100"}, {"align=..12", "align=8"}, {"dtype=f16,f32", "dtype=f16"},
    };

    (void)state;
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
        struct shape got = example_shape(CASES[i][0]), expected = example_shape(CASES[i][1]);
        assert_memory_equal(got.values, expected.values, sizeof got.values);
    }
}

static void test_a_class_is_written_with_its_token_counts(void **state)
{
    static const char *const CASES[][3] = {
        {"m=0", "m=0 n", "m=0 n"},
        {"m=1", "m=1 n", "m=1 n"},
        {"m=2", "m=2 n", "m=2 n"},
        {"m=3", "m=3..4 n", "m=3,3..4 n"},
        {"m=128", "m=65..128 n", "m=65..128 n"},
    };
    char text[SHAPE_TEXT_BYTES];

    (void)state;
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
        struct shape shape = example_shape(CASES[i][0]);
        assert_contains(shape_format_class(&shape, text), CASES[i][1]);
        assert_contains(shape_format_with_class(&shape, text), CASES[i][2]);
    }
    assert_string_equal(shape_format_class_text("m=8 n=2", text), "m=8 n=2");
}

static void test_bad_keys_name_the_cause(void **state)
{
    static const char *const CASES[][2] = {
        {"rows=3", "no key 'rows': expected m, n"},
        {"m=1 M=2", "given twice"},
        {"m", "not KEY=VALUE"},
        {"n=-1", "n: '-1' is not a whole number"},
        {"m=9..3", "m: '9..3' can never match"},
        {"m=8,", "m: '' is not a whole number"},
        {"n=4,096", "write numbers as 4096"},
        {"m=1..8 m=2", "given twice"},
        {"dtype=f16,int8", "not one of f32, f16, bf16"},
        {"align=5..7", "power of two"},
        {"dtype=int8", "not one of f32, f16, bf16"},
        {"align=12", "power of two"},
        {"dtype=f32 align=2", "less than one f32 element"},
        {"weight=f16", "in its dtype or f32"},
        {"out_dtype=f16", "x's sizes, in its dtype or f32"},
        {"dtype=f32 out_dtype=bf16", "x's sizes, in its dtype or f32"},
        {"weight=none weight_offset=1", "expected 0, as there is no weight"},
        {"weight_offset=inf", "expected a finite number"},
        {"weight_offset=some", "weight_offset: 'some' is not a number"},
        {"weight_offset=2 weight_offset=2", "given twice"},
        {"round_before_weight=2", "not one of no, yes"},
        {"in_place=residual", "needs residual=yes"},
        {"in_place=yes out_dtype=f32", "needs the same address, dtype and layout"},
        {"bias=f16", "one row of x, in its dtype or f32"},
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
        cmocka_unit_test(test_each_way_of_writing_in_place_can_be_pasted_back),
        cmocka_unit_test(test_an_offset_is_a_number_in_a_call_and_a_flag_in_a_pattern),
        cmocka_unit_test(test_class_rounds_only_the_rows),
        cmocka_unit_test(test_a_range_or_a_list_gives_its_representative),
        cmocka_unit_test(test_a_class_is_written_with_its_token_counts),
        cmocka_unit_test(test_bad_keys_name_the_cause),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
