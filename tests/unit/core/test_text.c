#include "base/text.h"
#include "base/units.h"
#include "unit.h"

static void test_sanitize(void **state)
{
    (void)state;
    assert_string_equal(text_sanitize((char[]){"naïve \xff\x1b[0m\n"}, false), "naïve ??[0m?");
    assert_string_equal(text_sanitize((char[]){"a\n\tb\r"}, true), "a\n\tb?");
    assert_string_equal(text_sanitize((char[]){"cut \xe2\x82"}, false), "cut ??");
    assert_string_equal(text_sanitize((char[]){"\xed\xa0\x80 \xf4\x90\x80\x80"}, false),
                        "??? ????");
}

static void test_quantities(void **state)
{
    char text[UNITS_TEXT_BYTES];
    struct error err;
    uint64_t value;

    (void)state;
    assert_int_equal(units_parse_duration("1.5 M", &value, &err), 0);
    assert_string_equal(units_format_duration(value, text), "90s");
    assert_int_equal(units_parse_size("0.5gib", &value, &err), 0);
    assert_string_equal(units_format_size(value, text), "512MiB");
    assert_int_equal(units_parse_size("4GB", &value, &err), 0);
    assert_int_equal(value, 4000000000);
}

static void test_bad_quantities(void **state)
{
    static const char *const BAD[] = {"",     "30",    "s",    "-1s",  "0s",
                                      "1e3s", "0x10s", "infs", "1,5s", "99999d"};
    struct error err;
    uint64_t ms;
    int64_t count;

    (void)state;
    for (size_t i = 0; i < sizeof BAD / sizeof *BAD; i++)
        assert_int_equal(units_parse_duration(BAD[i], &ms, &err), ERR_INVALID);
    assert_int_equal(units_parse_count("9_223_372_036_854_775_807", &count, &err), 0);
    assert_int_equal(units_parse_count("9223372036854775808", &count, &err), ERR_INVALID);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_sanitize),
        cmocka_unit_test(test_quantities),
        cmocka_unit_test(test_bad_quantities),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
