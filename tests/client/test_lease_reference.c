/* Calls of ovd_dispatch with OVD_CALL_OR_REFERENCE. */
#include "tests/client/gemm.h"
#include "tests/client/norm.h"
#include "tests/client/operator.h"

static void assert_serves_both_ops(struct fixture *fixture, const char *reason)
{
    struct gemm_job gemm;
    struct norm norm;

    norm_init(&norm, fixture->client);
    norm.call.flags = OVD_CALL_OR_REFERENCE;
    norm.views[JOB_Y].data = NULL;
    for (int i = 1; i <= 2; i++) {
        assert_served(&norm, OVD_REFERENCE, "reference");
        assert_string_equal(norm.result.reason, reason);
        assert_int_equal(norm.allocations, i);
    }
    for (int masked = 0; masked < 2; masked++) {
        gemm_job_init(&gemm, fixture->client, masked);
        gemm.call.flags = OVD_CALL_OR_REFERENCE;
        gemm_job_assert_right(&gemm, 1, OVD_REFERENCE);
        assert_string_equal(gemm.result.reason, reason);
    }
}

static void test_with_a_daemon(void **state)
{
    operator_set_policy(*state, "use: reference");
    assert_serves_both_ops(*state, "policy");
}

static void test_with_no_daemon(void **state)
{
    fixture_kill(*state);
    assert_serves_both_ops(*state, "no_daemon");
}

static void test_gives_way_to_a_lease(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    norm.call.flags = OVD_CALL_OR_REFERENCE;
    assert_served(&norm, OVD_REFERENCE, "reference");
    eventually(norm_route(&norm) != OVD_REFERENCE);
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

static void test_takes_empty_tensors(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    norm.call.flags = OVD_CALL_OR_REFERENCE;
    norm.job.sizes[0] = 0;
    norm.views[JOB_X].data = NULL;
    assert_served(&norm, OVD_REFERENCE, "reference");
    assert_true(norm_is_untouched(&norm));
}

static void test_a_broken_contract_is_an_error(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    norm.call.flags = OVD_CALL_OR_REFERENCE;
    norm.views[JOB_WEIGHT].sizes = (int64_t[]){3};
    assert_fails(norm_dispatch(&norm, PATIENT_MS), OVD_ERR_INVALID, "weight");
    norm.call.op = "layer_norm";
    assert_fails(norm_dispatch(&norm, PATIENT_MS), OVD_ERR_NOT_FOUND, "layer_norm");
}

static void test_will_not_add_to_memory_that_it_allocates(void **state)
{
    struct fixture *fixture = *state;
    struct gemm_job gemm;

    gemm_job_init(&gemm, fixture->client, false);
    gemm.call.flags = OVD_CALL_OR_REFERENCE;
    gemm.views[GEMM_VIEW_OUT].data = NULL;
    assert_fails(ovd_dispatch(fixture->client, &gemm.call, PATIENT_MS, &gemm.result),
                 OVD_ERR_INVALID, "'out' has no data");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_with_a_daemon),
        lease_test(test_with_no_daemon),
        lease_test(test_gives_way_to_a_lease),
        lease_test(test_takes_empty_tensors),
        lease_test(test_a_broken_contract_is_an_error),
        lease_test(test_will_not_add_to_memory_that_it_allocates),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
