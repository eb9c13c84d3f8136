/* Giving a call another count of tokens. */
#include "example.h"
#include "kernels/contract/layout.h"
#include "kernels/contract/resize.h"
#include "kernels/ops/grouped_gemm/grouped_gemm.h"

static struct call resized(struct call call, int64_t tokens)
{
    struct call result;

    assert_true(resize_call(&call, tokens, &result));
    return result;
}

/* rms_norm of [batch, length, heads, 64], where x has these strides and y is contiguous. */
static struct call heads(long long batch, long long length, long long count, long long row_stride)
{
    struct call call = example("rstd=no n=64");
    struct ovd_layout *x = &call.problem.operands[RMS_NORM_X].layout;
    struct error err;

    *x = layout_contiguous(4, (long long[]){batch, length, count, 64});
    call.problem.operands[RMS_NORM_Y].layout = *x;
    x->stride[1] = row_stride;
    x->stride[0] = row_stride * length;
    assert_int_equal(call_check(&call, &err), 0);
    return call;
}

static void test_every_sample_shape_reaches_the_edges_of_its_class(void **state)
{
    (void)state;
    for (const struct op *const *op = op_table; *op; op++) {
        for (const char *const *keys = (*op)->sample_shapes[BACKEND_CUDA]; *keys; keys++) {
            struct call call = example_of(*op, *keys);
            for (int64_t tokens = 33; tokens < 100000; tokens *= 7) {
                struct call other = resized(call, tokens);
                assert_int_equal(resize_tokens(&other), tokens);
            }
        }
    }
}

static void test_gaps_and_alignment_are_kept(void **state)
{
    struct call call = example("m=100 n=64 layout=sliced align=4"), other = resized(call, 65);

    (void)state;
    assert_int_equal(other.problem.operands[RMS_NORM_X].layout.stride[0],
                     call.problem.operands[RMS_NORM_X].layout.stride[0]);
    assert_int_equal(other.problem.operands[RMS_NORM_X].align, 4);
    assert_int_equal(other.problem.operands[RMS_NORM_RSTD].layout.size[0], 65);
}

static void test_an_outer_stride_moves_and_is_padded_only_for_alignment(void **state)
{
    struct call call = example_of(&grouped_gemm_op, "form=m m=96 a_layout=column");

    (void)state;
    assert_int_equal(resized(call, 128).problem.operands[GEMM_A].layout.stride[1], 128);
    assert_int_equal(resized(call, 65).problem.operands[GEMM_A].layout.stride[1], 72);
}

static void test_scales_follow_the_tokens(void **state)
{
    static const char *const FORMS[] = {"m",      "m scaling=row",      "k", "k scaling=row", "n",
                                        "masked", "batched scaling=row"};
    static const int SIZES[] = {100, 128, 200, 300, 1000};
    char keys[SHAPE_TEXT_BYTES];

    (void)state;
    for (int i = 0; i < 7 * 25; i++) {
        int from = SIZES[i / 7 % 5], to = SIZES[i / 35] + 1;
        snprintf(keys, sizeof keys, "form=%s dtype=e4m3 m=%d n=%d k=%d", FORMS[i % 7], from, from,
                 from);
        struct call other = resized(example_of(&grouped_gemm_op, keys), to);

        assert_int_equal(resize_tokens(&other), to);
        for (int operand = GEMM_SCALE_A; operand <= GEMM_SCALE_B; operand++)
            assert_true(layout_is_unique(&other.problem.operands[operand].layout));
    }
}

static void test_evenly_spaced_rows_reach_any_count(void **state)
{
    struct call other = resized(heads(2, 5, 10, 640), 65);

    (void)state;
    assert_int_equal(resize_tokens(&other), 65);
}

static void test_unevenly_spaced_rows_round_into_the_class(void **state)
{
    struct call call = heads(1, 10, 10, 1920), low = resized(call, 65), high = resized(call, 128);

    (void)state;
    assert_int_equal(resize_tokens(&low), 70);
    assert_int_equal(resize_tokens(&high), 120);
    assert_int_equal(high.problem.operands[RMS_NORM_X].layout.stride[1], 1920);
    assert_false(resize_call(&call, 95, &low));
}

static void test_one_token_or_none_cannot_be_resized(void **state)
{
    struct call one = example("m=1"), many = example("m=8"), other;

    (void)state;
    assert_false(resize_call(&one, 2, &other));
    assert_false(resize_call(&many, 0, &other));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_sample_shape_reaches_the_edges_of_its_class),
        cmocka_unit_test(test_gaps_and_alignment_are_kept),
        cmocka_unit_test(test_an_outer_stride_moves_and_is_padded_only_for_alignment),
        cmocka_unit_test(test_scales_follow_the_tokens),
        cmocka_unit_test(test_evenly_spaced_rows_reach_any_count),
        cmocka_unit_test(test_unevenly_spaced_rows_round_into_the_class),
        cmocka_unit_test(test_one_token_or_none_cannot_be_resized),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
