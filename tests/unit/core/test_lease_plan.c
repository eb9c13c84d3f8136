/* A plan's tensor maps, on their way from the daemon to libovd. */
#include <stdlib.h>

#include "base/alloc.h"
#include "client/lib/lease/decode.h"
#include "daemon/policy/to_proto.h"
#include "unit.h"

static const struct ovd_tensor_map MAPS[] = {
    {.operand = 2,
     .rank = 5,
     .swizzle_bytes = 128,
     .l2_promotion_bytes = 256,
     .offset = INT64_C(1) << 40,
     .size = {72, INT64_C(1) << 32, 3, 4, 5},
     .stride = {1, 80, 0, INT64_C(1) << 40, 96},
     .box = {64, 256, 1, 2, 3}},
    {.rank = 1, .size = {8}, .stride = {1}, .box = {8}},
};

static struct ovd_plan plan;
static struct proto_launches launches;
static struct lease received;

/* The message borrows from the plan. Gives the first map in it, for a test to spoil. */
static Ovd__TensorMap *begin_message(void)
{
    plan = (struct ovd_plan){0};

    struct ovd_launch *first = ovd_launch(&plan, "first", 2, 384);
    ovd_pass_tensor_map(first, &MAPS[0]);
    ovd_pass_integer(first, -7);
    ovd_pass_tensor_map(first, &MAPS[1]);

    struct ovd_launch *second = ovd_launch(&plan, "second", 1, 32);
    for (int i = 1; i <= OVD_MAX_TENSOR_MAPS; i++)
        ovd_pass_tensor_map(second, &MAPS[i % 2]);
    assert_int_equal(to_proto_launches(&launches, &plan), 2);
    return launches.list[0]->slots[0]->tensor_map;
}

static int deliver(enum backend backend, struct error *err)
{
    static struct call_device_ops ops;
    Ovd__Outcome outcome = OVD__OUTCOME__INIT;
    Ovd__Lease message = OVD__LEASE__INIT;

    message.route = "leased";
    message.outcome = &outcome;
    message.n_launches = plan.launch_count;
    message.launches = launches.list;

    uint8_t *bytes = alloc_zeroed(ovd__lease__get_packed_size(&message), 1);
    Ovd__Lease *unpacked = ovd__lease__unpack(NULL, ovd__lease__pack(&message, bytes), bytes);
    free(bytes);
    assert_non_null(unpacked);

    ops.backend = backend;
    memset(&received, 0, sizeof received);
    received.device.ops = &ops;
    int rc = lease_decode(&received, unpacked, err);
    ovd__lease__free_unpacked(unpacked, NULL);
    return rc;
}

static void assert_refused(int code, const char *why)
{
    struct error err;

    assert_int_equal(deliver(BACKEND_CUDA, &err), code);
    assert_contains(err.message, why);
}

static void test_maps_arrive_as_they_were_planned(void **state)
{
    struct error err;

    (void)state;
    begin_message();
    assert_int_equal(deliver(BACKEND_CUDA, &err), 0);
    assert_int_equal(received.plan.launch_count, 2);
    assert_memory_equal(received.plan.launches, plan.launches, sizeof plan.launches);
}

static void test_a_map_may_be_passed_twice(void **state)
{
    const struct ovd_launch *launch = &received.plan.launches[0];
    struct error err;

    (void)state;
    begin_message();
    ovd_pass(&plan.launches[0], OVD_SLOT_TENSOR_MAP, 0);
    to_proto_launches(&launches, &plan);
    assert_int_equal(deliver(BACKEND_CUDA, &err), 0);
    assert_int_equal(launch->slots[3].kind, OVD_SLOT_TENSOR_MAP);
    assert_memory_equal(&launch->tensor_maps[launch->slots[3].value], &MAPS[0], sizeof *MAPS);
}

static void test_a_slot_must_have_its_map(void **state)
{
    (void)state;
    begin_message();
    launches.list[0]->slots[0]->tensor_map = NULL;
    assert_refused(ERR_UNSUPPORTED, "tensor maps");
}

static void test_lists_must_agree_and_fit(void **state)
{
    static int64_t ones[OVD_MAX_MAP_RANK + 1] = {1, 1, 1, 1, 1, 1};

    (void)state;
    begin_message()->n_sizes--;
    assert_refused(ERR_UNSUPPORTED, "tensor maps");
    begin_message()->n_strides--;
    assert_refused(ERR_UNSUPPORTED, "tensor maps");
    begin_message()->n_box--;
    assert_refused(ERR_UNSUPPORTED, "tensor maps");

    Ovd__TensorMap *map = begin_message();
    map->sizes = map->strides = map->box = ones;
    map->n_sizes = map->n_strides = map->n_box = OVD_MAX_MAP_RANK + 1;
    assert_refused(ERR_UNSUPPORTED, "tensor maps");
    map->n_sizes = map->n_strides = map->n_box = 0;
    assert_refused(ERR_INVALID, "rank is 0");
}

/* A newer daemon's field could change what the map means. */
static void test_an_unknown_field_is_refused(void **state)
{
    ProtobufCMessageUnknownField field = {99, PROTOBUF_C_WIRE_TYPE_VARINT, 1, (uint8_t[]){1}};
    Ovd__TensorMap *map = begin_message();

    (void)state;
    map->base.n_unknown_fields = 1;
    map->base.unknown_fields = &field;
    assert_refused(ERR_UNSUPPORTED, "tensor maps");
}

static void test_values_are_checked_again(void **state)
{
    (void)state;
    begin_message()->operand = OVD_MAX_OPERANDS;
    assert_refused(ERR_INVALID, "operand is");
    begin_message()->operand = UINT32_MAX;
    assert_refused(ERR_INVALID, "operand is");
    begin_message()->swizzle_bytes = 16;
    assert_refused(ERR_INVALID, "swizzle_bytes is 16");
    begin_message()->box[4] = 257;
    assert_refused(ERR_INVALID, "box is 257");
    begin_message()->offset = -8;
    assert_refused(ERR_INVALID, "offset is -8");
}

static void test_one_map_too_many_is_refused(void **state)
{
    (void)state;
    begin_message();

    Ovd__Launch *full = launches.list[1];
    full->slots[full->n_slots++] = full->slots[0];
    assert_refused(ERR_INVALID, "7 tensor maps is over the limit");
}

static void test_the_host_takes_none(void **state)
{
    struct error err;

    (void)state;
    begin_message();
    assert_int_equal(deliver(BACKEND_HOST, &err), ERR_INVALID);
    assert_contains(err.message, "tensor maps is over the limit of 0");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_maps_arrive_as_they_were_planned),
        cmocka_unit_test(test_a_map_may_be_passed_twice),
        cmocka_unit_test(test_a_slot_must_have_its_map),
        cmocka_unit_test(test_lists_must_agree_and_fit),
        cmocka_unit_test(test_an_unknown_field_is_refused),
        cmocka_unit_test(test_values_are_checked_again),
        cmocka_unit_test(test_one_map_too_many_is_refused),
        cmocka_unit_test(test_the_host_takes_none),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
