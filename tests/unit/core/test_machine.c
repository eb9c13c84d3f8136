#include "daemon/children/machine.h"
#include "unit.h"

static void test_a_driver_older_than_nvrtc_is_named_with_it(void **state)
{
    char text[MACHINE_OLD_DRIVER_BYTES];

    (void)state;
    machine_describe_old_driver(12040, 12090, text);
    assert_string_equal(text, "the driver is for CUDA 12.4, and NVRTC is 12.9");
    machine_describe_old_driver(13000, 13000, text);
    assert_string_equal(text, "");
}

static void test_a_mig_instance_is_found_as_nvidia_smi_names_it(void **state)
{
    static const struct machine MACHINE = {
        .devices = {{0, 0, "GPU-0a1b"}, {1, 1, "GPU-0a1c"}, {2, 2, "host2"}}, .device_count = 3};
    const struct device *device;
    struct error err;

    (void)state;
    assert_int_equal(machine_find_device(&MACHINE, "MIG-0A1C", &device, &err), 0);
    assert_int_equal(device->index, 1);
    assert_int_equal(machine_find_device(&MACHINE, "MIG-2", &device, &err), ERR_NOT_FOUND);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_driver_older_than_nvrtc_is_named_with_it),
        cmocka_unit_test(test_a_mig_instance_is_found_as_nvidia_smi_names_it),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
