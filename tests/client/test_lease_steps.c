/* ovd_call.step, and the other fields and flags with which a caller steers its leases. */
#include <stddef.h>

#include "tests/client/norm.h"
#include "tests/client/operator.h"

static void test_a_step_keeps_its_kernel(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    operator_set_policy(fixture, "use: reference");
    norm.call.step = 10;
    assert_declined(&norm, "policy");
    operator_set_policy(fixture, "use: [spin.*], run: leased");
    assert_int_equal(norm_final_route(&norm), OVD_DECLINED);
    norm.call.step = 20;
    assert_comes_to_serve(&norm, OVD_LEASED, "spin");
    operator_set_policy(fixture, "use: [rms_norm.*]");
    norm.call.step = 0;
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
    norm.call.step = 30;
    assert_served(&norm, OVD_LEASED, "rms_norm");

    fixture_restart(fixture);
    norm.call.step = 25;
    assert_served(&norm, OVD_LEASED, "spin");
    assert_int_equal(norm.result.flags, OVD_RESULT_OUTDATED);
    norm.call.step = 1;
    assert_declined(&norm, "policy");
}

static void test_a_denial_takes_it_and_says_so(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    operator_set_policy(fixture, "use: [spin.*], run: leased");
    norm.call.step = 1;
    assert_comes_to_serve(&norm, OVD_LEASED, "spin");
    operator_deny(fixture, "spin.*", NULL, 0);
    for (int i = 0; i < 2; i++) {
        assert_declined(&norm, "operator");
        assert_true(norm.result.flags & OVD_RESULT_CHANGED);
    }
    norm.call.step = 2;
    assert_declined(&norm, "operator");
    assert_int_equal(norm.result.flags, 0);
}

static int refuse(void *context)
{
    (void)context;
    return 0;
}

/* This test must run first, since a process never unloads code. */
static void test_code_is_loaded_only_if_may_load_allows(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    norm.call.may_load = refuse;
    operator_set_policy(fixture, "first_call: wait");
    assert_declined(&norm, "pending");
    assert_contains(norm.result.detail, "another stream");
    assert_ok(ovd_await_verdicts(fixture->client, PATIENT_MS));
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

static void test_a_checked_call_that_is_wrong_is_an_error(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    operator_set_policy(fixture, "use: reference");
    norm.call.flags = OVD_CALL_CHECKED;
    assert_declined(&norm, "policy");
    norm.views[JOB_WEIGHT].sizes = (int64_t[]){3};
    assert_fails(norm_dispatch(&norm, PATIENT_MS), OVD_ERR_INVALID, "weight");
}

static void test_the_structs_may_end_before_these_fields(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    norm.call.size = offsetof(struct ovd_call, step);
    norm.result.size = offsetof(struct ovd_call_result, flags);
    norm.call.step = 1;
    norm.result.flags = 7;
    operator_set_policy(fixture, "use: reference");
    assert_declined(&norm, "policy");
    operator_set_policy(fixture, "use: auto");
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
    assert_int_equal(norm.result.flags, 7);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_code_is_loaded_only_if_may_load_allows),
        lease_test(test_a_step_keeps_its_kernel),
        lease_test(test_a_denial_takes_it_and_says_so),
        lease_test(test_a_checked_call_that_is_wrong_is_an_error),
        lease_test(test_the_structs_may_end_before_these_fields),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
