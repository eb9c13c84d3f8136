#include <math.h>

#include "kernels/contract/dtype.h"
#include "ovd_half.h"
#include "unit.h"

/* A 16-bit float's value, worked out from the format's definition. */
static double value_of(unsigned bits, int fraction_bits)
{
    int bias = (1 << (14 - fraction_bits)) - 1, exponent = (int)(bits & 0x7fff) >> fraction_bits;
    unsigned fraction = bits & ((1U << fraction_bits) - 1);
    double magnitude =
        exponent ? ldexp(fraction + (1U << fraction_bits), exponent - bias - fraction_bits)
                 : ldexp(fraction, 1 - bias - fraction_bits);

    return bits & 0x8000 ? -magnitude : magnitude;
}

static unsigned rounded(int dtype, float value)
{
    uint16_t bits;

    ovd_store(dtype, &bits, 0, value);
    return bits;
}

/* Every finite value, and the floats at and on either side of each tie. */
static void check_format(int dtype, int fraction_bits, unsigned infinity)
{
    for (unsigned sign = 0; sign <= 0x8000; sign += 0x8000) {
        for (unsigned bits = sign; bits < sign + infinity; bits++) {
            float value = ovd_load(dtype, &(uint16_t){(uint16_t)bits}, 0);
            float tie = (float)((value + value_of(bits + 1, fraction_bits)) / 2);

            assert_true(value == value_of(bits, fraction_bits));
            assert_int_equal(rounded(dtype, value), bits);
            assert_int_equal(rounded(dtype, nextafterf(tie, 0)), bits);
            assert_int_equal(rounded(dtype, tie), bits + (bits & 1));
            assert_int_equal(rounded(dtype, nextafterf(tie, 2 * tie)), bits + 1);
        }
    }
    assert_int_equal(rounded(dtype, INFINITY), infinity);
    assert_true(isinf(ovd_load(dtype, &(uint16_t){(uint16_t)infinity}, 0)));
    assert_true(isnan(ovd_load(dtype, &(uint16_t){(uint16_t)(infinity + 1)}, 0)));
    assert_true((rounded(dtype, ovd_float_from_bits(0x7f800001)) & 0x7fff) > infinity);
    assert_true((rounded(dtype, ovd_float_from_bits(0xffffffff)) & 0x7fff) > infinity);
    assert_true(dtype_max(dtype) == value_of(infinity - 1, fraction_bits));
}

static void test_f16_rounds_to_nearest_even(void **state)
{
    (void)state;
    check_format(OVD_F16, 10, 0x7c00);
    assert_int_equal(rounded(OVD_F16, 1e30F), 0x7c00);
}

static void test_bf16_rounds_to_nearest_even(void **state)
{
    (void)state;
    check_format(OVD_BF16, 7, 0x7f80);
}

static double e4m3_value_of(int code)
{
    return code < 8 ? ldexp(code, -9) : ldexp(8 + code % 8, code / 8 - 10);
}

static void test_e4m3_rounds_to_nearest_even(void **state)
{
    (void)state;
    for (int byte = 0; byte < 256; byte++) {
        int code = byte & 0x7f;
        double sign = byte & 0x80 ? -1 : 1;
        float value = ovd_load(OVD_E4M3, &(uint8_t){(uint8_t)byte}, 0);
        float tie = (float)(sign * (e4m3_value_of(code) + e4m3_value_of(code + 1)) / 2);

        assert_int_equal(ovd_to_e4m3(value), byte);
        assert_true(code == 0x7f ? isnan(value) : value == sign * e4m3_value_of(code));
        if (code == 0x7f)
            continue;
        assert_int_equal(ovd_to_e4m3(nextafterf(tie, 0)), byte);
        assert_int_equal(ovd_to_e4m3(tie), byte + (byte & 1));
        assert_int_equal(ovd_to_e4m3(nextafterf(tie, 2 * tie)), byte + 1);
    }
    assert_true(isnan(ovd_round(OVD_E4M3, 1e30F)) && isnan(ovd_round(OVD_E4M3, -INFINITY)));
    assert_true(dtype_max(OVD_E4M3) == ovd_from_e4m3(0x7e));
}

static void test_names(void **state)
{
    (void)state;
    assert_int_equal(dtype_parse("BF16"), OVD_BF16);
    assert_int_equal(dtype_parse("torch.bfloat16"), OVD_BF16);
    assert_int_equal(dtype_parse("half"), OVD_F16);
    assert_int_equal(dtype_parse("float64"), 0);
    assert_string_equal(dtype_name(OVD_F32), "f32");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_f16_rounds_to_nearest_even),
        cmocka_unit_test(test_bf16_rounds_to_nearest_even),
        cmocka_unit_test(test_e4m3_rounds_to_nearest_even),
        cmocka_unit_test(test_names),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
