#include "example.h"
#include "kernels/contract/layout.h"

/* Compares span, uniqueness and copying with what visiting every element shows. */
static void check_against_walk(struct ovd_layout layout)
{
    char from[64], to[64] = {0}, visits[64] = {0};
    bool shared = false;
    int64_t last = -1;
    struct error err;

    assert_int_equal(layout_check(&layout, &err), 0);
    for (int64_t i = 0; i < layout_elements(&layout); i++) {
        int64_t at = ovd_offset(&layout, layout.rank, i);
        shared |= visits[at];
        visits[at] = 1;
        last = at > last ? at : last;
    }
    assert_int_equal(layout_span(&layout), last + 1);
    assert_false(shared && layout_is_unique(&layout));
    memset(from, 1, sizeof from);
    layout_copy(&layout, 1, to, from);
    assert_memory_equal(to, visits, sizeof to);
}

static void test_every_small_layout(void **state)
{
    (void)state;
    for (int sizes = 0; sizes < 4 * 4 * 4; sizes++) {
        for (int strides = 0; strides < 8 * 8 * 8; strides++)
            check_against_walk((struct ovd_layout){3,
                                                   {sizes % 4, sizes / 4 % 4, sizes / 16},
                                                   {strides % 8, strides / 8 % 8, strides / 64}});
    }
}

static void test_layouts_that_would_overflow(void **state)
{
    struct ovd_layout cases[] = {
        {2, {INT64_MAX, 2}, {0, 0}},
        {1, {3}, {INT64_MAX}},
        {3, {1LL << 40, 1LL << 40, 0}, {0}},
        {1, {-1}, {1}},
        {1, {2}, {-1}},
        {OVD_MAX_RANK + 1},
    };
    struct error err;

    (void)state;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_int_not_equal(layout_check(&cases[i], &err), 0);
}

static void test_reach_is_exact(void **state)
{
    struct call call = example("m=3 n=5 dtype=f32 align=4");
    struct error err;

    (void)state;
    assert_int_equal(call_check_reach(&call, RMS_NORM_X, 4 + 60, &err), 0);
    assert_int_equal(call_check_reach(&call, RMS_NORM_X, 4 + 59, &err), ERR_INVALID);
    call.places[RMS_NORM_X].offset = UINT64_MAX - 3;
    assert_int_equal(call_check(&call, &err), ERR_INVALID);
}

static void test_only_inputs_may_overlap(void **state)
{
    struct call call = example("m=2 n=4 dtype=f32");
    struct error err;

    (void)state;
    call.places[RMS_NORM_WEIGHT] = call.places[RMS_NORM_X];
    call.places[RMS_NORM_Y] = (struct place){call.places[RMS_NORM_X].buffer, 32};
    assert_int_equal(call_check(&call, &err), 0);
    call.places[RMS_NORM_Y].offset = 28;
    assert_int_equal(call_check(&call, &err), ERR_INVALID);
    assert_contains(err.message, "'y' overlaps 'x'");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_small_layout),
        cmocka_unit_test(test_layouts_that_would_overflow),
        cmocka_unit_test(test_reach_is_exact),
        cmocka_unit_test(test_only_inputs_may_overlap),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
