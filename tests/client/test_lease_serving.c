/* How a shape comes to be leased, and what a leased call does and does not do. */
#include <unistd.h>

#include "tests/client/gemm.h"
#include "tests/client/norm.h"
#include "tests/client/operator.h"

static void test_pending_and_then_leased(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    assert_declined(&norm, "pending");
    assert_string_equal(norm.result.served_by, "");
    eventually(norm_route(&norm) != OVD_DECLINED);
    assert_served(&norm, OVD_LEASED, "rms_norm");
    assert_string_equal(norm.result.reason, "");
}

static void test_a_policy_can_make_the_first_call_wait(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    operator_set_policy(fixture, "use: [rms_norm.*], first_call: wait");
    norm_init(&norm, fixture->client);
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

static void test_a_hit_sends_nothing(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
    for (int i = 0; i < 10; i++)
        assert_served(&norm, OVD_LEASED, "rms_norm");
    assert_int_equal(operator_counter(fixture, "leases"), 1);
    assert_int_equal(operator_holdings_of(fixture, getpid()).calls, 11);
    assert_int_equal(norm.allocations, 0);
    fixture_freeze(fixture);
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

static void test_a_new_token_count_is_leased_at_once(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
    int code = fixture_count_descriptors(true);

    norm.job.sizes[0]--;
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
    struct operator_holdings holdings = operator_holdings_of(fixture, getpid());
    assert_int_equal(holdings.classes, 1);
    assert_int_equal(holdings.shapes, 2);
    assert_int_equal(operator_counter(fixture, "leases"), 2);
    assert_int_equal(fixture_count_descriptors(true), code);
}

static void test_allocates_outputs_only_if_it_serves(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    norm.views[JOB_Y].data = NULL;
    assert_declined(&norm, "pending");
    assert_int_equal(norm.allocations, 0);
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
    assert_int_equal(norm.allocations, 1);
    assert_int_equal(norm.allocated_bytes, sizeof norm.copy.y);
}

/* No other test here loads this override. */
static void test_workspace_is_the_callers(void **state)
{
    struct fixture *fixture = *state;
    unsigned char bytes[NORM_WORKSPACE_BYTES] = {0};
    const size_t aligned = 256, end = aligned + sizeof(float) * JOB_MAX_ROWS;
    int code = fixture_count_descriptors(true);
    size_t inside = 0, outside = 0;
    struct norm norm;

    operator_set_policy(fixture, "use: [workspace.*], run: leased");
    norm_init(&norm, fixture->client);
    assert_true(place_put(norm.workspace++, bytes, sizeof bytes, norm.call.stream));
    assert_comes_to_serve(&norm, OVD_LEASED, "workspace");
    assert_int_equal(norm.allocations, 1);
    assert_true(1 + norm.allocated_bytes >= end);
    assert_true(place_get(bytes, norm.workspace - 1, sizeof bytes, norm.call.stream));
    for (size_t i = 0; i < sizeof bytes; i++)
        *(i >= aligned && i < end ? &inside : &outside) += bytes[i] != 0;
    assert_true(inside > 0);
    assert_int_equal(outside, 0);
    assert_int_equal(fixture_count_descriptors(true), code + !place_is_gpu());

    norm.workspace = NULL;
    assert_fails(norm_dispatch(&norm, PATIENT_MS), OVD_ERR_MEMORY, "the workspace");
    norm.call.allocate = NULL;
    assert_declined(&norm, "unsupported");
}

static void test_an_unwanted_override_serves_only_by_name(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    operator_set_policy(fixture, "use: auto");
    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
    norm.call.unwanted = place_is_gpu() ? "rms_norm.cuda" : "rms_norm.host";
    assert_declined(&norm, "unwanted");
    operator_set_policy(fixture, "use: [rms_norm.*]");
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

static void test_grouped_gemm(void **state)
{
    struct fixture *fixture = *state;
    struct gemm_job gemm;

    operator_set_policy(fixture, "use: [gemm_fault.*], run: leased, first_call: wait");
    gemm_job_init(&gemm, fixture->client, false);
    gemm_job_assert_right(&gemm, 1, OVD_LEASED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_pending_and_then_leased),
        lease_test(test_a_policy_can_make_the_first_call_wait),
        lease_test(test_a_hit_sends_nothing),
        lease_test(test_a_new_token_count_is_leased_at_once),
        lease_test(test_allocates_outputs_only_if_it_serves),
        lease_test(test_workspace_is_the_callers),
        lease_test(test_an_unwanted_override_serves_only_by_name),
        lease_test(test_grouped_gemm),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
