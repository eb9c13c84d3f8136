#include "base/array.h"
#include "daemon/roles/backend/cuda_blame.h"
#include "unit.h"

static void test_only_what_code_can_cause_denies_it(void **state)
{
    enum { CONTAINED = 226 };
    static const int MACHINES[] = {CONTAINED, CUDA_ERROR_ECC_UNCORRECTABLE, CUDA_ERROR_UNKNOWN,
                                   CUDA_ERROR_MPS_CLIENT_TERMINATED};
    static const int KERNELS[] = {CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_LAUNCH_FAILED,
                                  CUDA_ERROR_ASSERT, CUDA_ERROR_INVALID_IMAGE};

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(MACHINES); i++)
        assert_int_equal(cuda_blame((CUresult)MACHINES[i]), OVD__CHILD_VERDICT__CHILD_BROKEN);
    for (size_t i = 0; i < ARRAY_COUNT(KERNELS); i++)
        assert_int_equal(cuda_blame((CUresult)KERNELS[i]), OVD__CHILD_VERDICT__CHILD_FAULT);
    assert_int_equal(cuda_blame(CUDA_ERROR_OUT_OF_MEMORY), OVD__CHILD_VERDICT__CHILD_REFUSED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_only_what_code_can_cause_denies_it)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
