#include "base/array.h"
#include "daemon/roles/checked_run/alias.h"
#include "daemon/roles/checked_run/slicing.h"
#include "example.h"
#include "kernels/contract/layout.h"
#include "kernels/ops/grouped_gemm/grouped_gemm.h"
#include "kernels/ops/rms_norm/rms_norm.h"
#include "unit.h"

#define MOST_BYTES 10000

static void test_the_slices_cover_each_output_once(void **state)
{
    const struct call calls[] = {
        example_of(&rms_norm_op, "m=101 n=333 residual=yes out_dtype=f32 weight=f32"),
        example_of(&rms_norm_op, "m=101 n=333 layout=sliced in_place=yes"),
        example_of(&rms_norm_op, "m=2 n=33333"),
        example_of(&grouped_gemm_op, "form=k groups=7 m=65 n=99 k=8 out_layout=column"),
        example_of(&grouped_gemm_op, "form=m m=300 n=99 k=8 out_layout=strided"),
    };
    struct slicing slicing;

    (void)state;
    for (const struct call *call = calls; call < calls + ARRAY_COUNT(calls); call++) {
        assert_true(slicing_plan(&slicing, call->op, &call->problem, MOST_BYTES));
        assert_true(slicing.count > 1);
        for (int i = 0; i < call->op->operand_count; i++) {
            const struct ovd_layout *layout = &call->problem.operands[i].layout;
            long long end = 0;

            for (int64_t slice = 0; slicing.is_cut[i] && slice < slicing.count; slice++) {
                struct offset_range range = slicing_range(&slicing, i, slice);

                assert_int_equal(range.first, end);
                end = range.end;
            }
            assert_int_equal(end, slicing.is_cut[i] ? layout_span(layout) : 0);
            assert_true(!slicing.is_cut[i] ||
                        slicing_bytes(&slicing, i) < 2 * (uint64_t)MOST_BYTES);
        }
    }
}

static void test_a_slice_has_the_same_rows_of_each_output(void **state)
{
    struct call call = example_of(&rms_norm_op, "m=101 n=333");
    struct slicing slicing;

    (void)state;
    assert_true(slicing_plan(&slicing, call.op, &call.problem, MOST_BYTES));
    for (int64_t slice = 0; slice < slicing.count; slice++) {
        struct offset_range rstd = slicing_range(&slicing, RMS_NORM_RSTD, slice);
        struct offset_range rows = slicing_rows(&call.problem.operands[RMS_NORM_Y].layout,
                                                slicing_range(&slicing, RMS_NORM_Y, slice));

        assert_memory_equal(&rows, &rstd, sizeof rows);
    }
}

static void test_a_row_that_is_written_in_place_is_not_cut(void **state)
{
    struct call call = example_of(&rms_norm_op, "m=2 n=33333 in_place=yes");
    struct slicing slicing;

    (void)state;
    assert_false(slicing_plan(&slicing, call.op, &call.problem, MOST_BYTES));
}

static void test_a_period_fits_and_divides_neither_a_power_of_two_nor_a_stride(void **state)
{
    struct call call = example_of(&grouped_gemm_op, "groups=256 n=4096 k=7168");
    const struct ovd_operand *b = &call.problem.operands[GEMM_B];
    uint64_t bytes = call_operand_bytes(b), group_bytes = bytes / 256;

    (void)state;
    for (uint64_t most = ALIAS_MIN_BYTES; most < 100 * PAGE_BYTES; most += PAGE_BYTES / 2) {
        struct alias alias = alias_shape_periodic(b, bytes, most);

        assert_true(alias.head + alias.period + alias.tail <= most);
        assert_int_equal(alias.head + alias.period * alias.repeats + alias.tail, bytes);
        assert_int_not_equal((UINT64_C(1) << 40) % alias.period, 0);
        assert_int_not_equal(group_bytes % alias.period, 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_slices_cover_each_output_once),
        cmocka_unit_test(test_a_slice_has_the_same_rows_of_each_output),
        cmocka_unit_test(test_a_row_that_is_written_in_place_is_not_cut),
        cmocka_unit_test(test_a_period_fits_and_divides_neither_a_power_of_two_nor_a_stride),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
