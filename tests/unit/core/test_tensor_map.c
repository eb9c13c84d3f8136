#include "example.h"
#include "kernels/contract/plan.h"

#define MAX_SIZE (INT64_C(1) << 32)
#define MAX_STRIDE (INT64_C(1) << 40)

static const struct ovd_tensor_map SOUND = {
    .rank = 3, .size = {64, 8, 2}, .stride = {1, 64, 512}, .box = {64, 8, 1}};

static struct ovd_plan plan;
static struct ovd_launch *launch;
static struct ovd_tensor_map *map; /* the second, so that a check of only the first would show */

static int begin_plan(void **state)
{
    (void)state;
    plan = (struct ovd_plan){0};
    launch = ovd_launch(&plan, "kernel", 1, 32);
    ovd_pass_tensor_map(launch, &SOUND);
    ovd_pass_tensor_map(launch, &SOUND);
    map = &launch->tensor_maps[1];
    return 0;
}

static void assert_accepted(void)
{
    struct error err;

    if (plan_check(&plan, &rms_norm_op, BACKEND_CUDA, &err))
        fail_msg("%s", err.message);
}

static void assert_refused(const char *why)
{
    struct error err;

    assert_int_equal(plan_check(&plan, &rms_norm_op, BACKEND_CUDA, &err), ERR_INVALID);
    assert_contains(err.message, why);
    begin_plan(NULL);
}

static void assert_range(int64_t *field, int64_t least, int64_t most, const char *why)
{
    const int64_t outside[] = {INT64_MIN, least - 1, most + 1, INT64_MAX};

    *field = least;
    assert_accepted();
    *field = most;
    assert_accepted();
    for (size_t i = 0; i < sizeof outside / sizeof *outside; i++) {
        *field = outside[i];
        assert_refused(why);
    }
}

static void test_operand(void **state)
{
    (void)state;
    map->operand = rms_norm_op.operand_count - 1;
    assert_accepted();
    map->operand++;
    assert_refused("tensor map 2 of kernel: operand is");
    map->operand = -1;
    assert_refused("operand is -1");
}

static void test_rank(void **state)
{
    (void)state;
    for (int i = 0; i < OVD_MAX_MAP_RANK; i++) {
        map->rank = i + 1;
        map->size[i] = map->box[i] = 1;
        assert_accepted();
    }
    map->rank++;
    assert_refused("rank is 6: expected 1 to 5");
    map->rank = 0;
    assert_refused("rank is 0");
}

static void test_offset(void **state)
{
    (void)state;
    assert_range(&map->offset, 0, INT64_C(1) << 40, "offset is");
}

static void test_each_dimension(void **state)
{
    (void)state;
    assert_range(&map->stride[0], 1, 1, "the first stride is");
    for (int i = 0; i < SOUND.rank; i++) {
        assert_range(&map->size[i], 1, MAX_SIZE, "a size is");
        assert_range(&map->box[i], 1, 256, "a side of the box is");
        if (i)
            assert_range(&map->stride[i], 0, MAX_STRIDE, "a stride is");
    }
}

static void assert_spans(int32_t *field, int least, const char *why)
{
    for (int bytes = -least; bytes <= 8 * least; bytes++) {
        *field = bytes;
        if (!bytes || bytes == least || bytes == 2 * least || bytes == 4 * least)
            assert_accepted();
        else
            assert_refused(why);
    }
}

static void test_swizzle_and_promotion(void **state)
{
    (void)state;
    assert_spans(&map->swizzle_bytes, 32, "swizzle_bytes is");
    assert_spans(&map->l2_promotion_bytes, 64, "l2_promotion_bytes is");
}

static void test_limit(void **state)
{
    (void)state;
    while (launch->tensor_map_count < OVD_MAX_TENSOR_MAPS)
        ovd_pass_tensor_map(launch, &SOUND);
    assert_accepted();
    ovd_pass_tensor_map(launch, &SOUND);
    assert_refused("7 tensor maps is over the limit of 6");
    launch->tensor_map_count += UINT64_C(1) << 32;
    assert_refused("4294967298 tensor maps");
}

static void test_a_slot_must_name_a_map(void **state)
{
    (void)state;
    ovd_pass(launch, OVD_SLOT_TENSOR_MAP, 2);
    assert_refused("argument 3 of kernel");
    ovd_pass(launch, OVD_SLOT_TENSOR_MAP, -1);
    assert_refused("argument 3 of kernel");
}

static void test_the_host_has_none(void **state)
{
    struct error err;

    (void)state;
    assert_int_equal(plan_check(&plan, &rms_norm_op, BACKEND_HOST, &err), ERR_INVALID);
    assert_contains(err.message, "2 tensor maps is over the limit of 0");
}

static void test_a_map_counts_as_passing_its_tensor(void **state)
{
    struct call call = example("weight=none rstd=no");

    (void)state;
    launch->tensor_maps[0].operand = ovd_operand(&call.problem, "x")->index;
    map->operand = ovd_operand(&call.problem, "y")->index;
    plan_decline_if_partial(&plan, call.op, &call.problem);
    assert_string_equal(plan.declined, "");

    /* The map is still there, but no argument has it. */
    launch->slot_count--;
    plan_decline_if_partial(&plan, call.op, &call.problem);
    assert_contains(plan.declined, "'y'");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_operand, begin_plan),
        cmocka_unit_test_setup(test_rank, begin_plan),
        cmocka_unit_test_setup(test_offset, begin_plan),
        cmocka_unit_test_setup(test_each_dimension, begin_plan),
        cmocka_unit_test_setup(test_swizzle_and_promotion, begin_plan),
        cmocka_unit_test_setup(test_limit, begin_plan),
        cmocka_unit_test_setup(test_a_slot_must_name_a_map, begin_plan),
        cmocka_unit_test_setup(test_the_host_has_none, begin_plan),
        cmocka_unit_test_setup(test_a_map_counts_as_passing_its_tensor, begin_plan),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
