/* Calls of ovd_dispatch that the daemon runs, on copies. */
#include "tests/client/gemm.h"
#include "tests/client/norm.h"
#include "tests/client/operator.h"

static void isolate(struct fixture *fixture, struct norm *norm)
{
    operator_set_policy(fixture, "use: [rms_norm.*], run: isolated");
    norm_init(norm, fixture->client);
    assert_comes_to_serve(norm, OVD_ISOLATED, "rms_norm");
}

static void test_reuses_its_buffer(void **state)
{
    struct norm norm;

    isolate(*state, &norm);
    norm.views[JOB_Y].data = NULL;
    for (int i = 0; i < 5; i++)
        assert_served(&norm, OVD_ISOLATED, "rms_norm");
    assert_int_equal(norm.allocations, 5);
    assert_int_equal(fixture_buffer_count(*state), 1);
}

static void test_copies_keep_their_alignment(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    operator_set_policy(fixture, "use: [spin.*]");
    operator_deny(fixture, "spin.*", "align=16", 0);
    norm_init(&norm, fixture->client);
    norm_move(&norm, norm.memory + 4);
    assert_comes_to_serve(&norm, OVD_ISOLATED, "spin");
}

static void assert_survives(struct fixture *fixture, const char *override, const char *reason)
{
    struct norm norm;

    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_ISOLATED, override);
    assert_true(norm_fill_with_magic(&norm));
    assert_ok(norm_dispatch(&norm, PATIENT_MS));
    assert_int_equal(norm.result.route, OVD_ISOLATED);
    assert_string_equal(norm.result.served_by, "reference");
    assert_string_equal(norm.result.reason, reason);
    assert_true(norm_is_right(&norm));
    assert_declined(&norm, reason);
}

static void test_survives_a_hang(void **state)
{
    operator_set_policy(*state, "use: [spin.*], launch_timeout: 2s");
    assert_survives(*state, "spin", "launch_timeout");
}

static void test_survives_a_fault(void **state)
{
    operator_set_policy(*state, "use: [fault.*]");
    assert_survives(*state, "fault", "launch_fault");
}

static void assert_updates(struct fixture *fixture, bool masked)
{
    struct gemm_job gemm;

    operator_set_policy(fixture, "use: [gemm_fault.*], first_call: wait");
    gemm_job_init(&gemm, fixture->client, masked);
    gemm_job_assert_right(&gemm, 1, OVD_ISOLATED);
    gemm_job_assert_right(&gemm, 2, OVD_ISOLATED);
    assert_contains(gemm.result.served_by, "gemm_fault");
    gemm_job_assert_right(&gemm, GEMM_MAGIC_BOUND, OVD_ISOLATED);
    assert_string_equal(gemm.result.reason, "launch_fault");
}

static void test_copies_in_an_output_that_accumulates(void **state)
{
    assert_updates(*state, false);
}

static void test_copies_in_an_output_that_is_masked(void **state)
{
    assert_updates(*state, true);
}

static void test_declines_an_output_with_gaps(void **state)
{
    struct norm norm;

    isolate(*state, &norm);
    norm.job.sizes[0] = JOB_MAX_ROWS / 2;
    norm.views[JOB_Y].strides = (int64_t[]){2 * JOB_COLUMNS, 1};
    assert_int_equal(norm_final_route(&norm), OVD_DECLINED);
    assert_string_equal(norm.result.reason, "unsupported");
    assert_contains(norm.result.detail, "output has gaps");
}

static void test_a_killed_daemon_costs_no_allocation(void **state)
{
    struct norm norm;

    isolate(*state, &norm);
    fixture_kill(*state);
    norm.views[JOB_Y].data = NULL;
    assert_declined(&norm, "no_daemon");
    assert_int_equal(norm.allocations, 0);
    fixture_start(*state);
    assert_comes_to_serve(&norm, OVD_ISOLATED, "rms_norm");
}

static void test_a_run_that_ends_late_writes_nothing(void **state)
{
    struct fixture *fixture = *state;
    struct norm late, next;

    isolate(fixture, &late);
    fixture_freeze(fixture);
    assert_true(norm_fill(&late, 1));
    assert_ok(norm_dispatch(&late, BRIEF_MS));
    assert_string_equal(late.result.reason, "no_daemon");

    fixture_thaw(fixture);
    norm_init(&next, fixture->client);
    eventually(norm_route(&next) != OVD_DECLINED);
    assert_served(&next, OVD_ISOLATED, "rms_norm");
    assert_ok(ovd_settle(fixture->client, PATIENT_MS));
    assert_true(norm_is_untouched(&late));
    assert_int_equal(fixture_buffer_count(fixture), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_reuses_its_buffer),
        lease_test(test_copies_keep_their_alignment),
        lease_test(test_survives_a_hang),
        lease_test(test_survives_a_fault),
        lease_test(test_copies_in_an_output_that_accumulates),
        lease_test(test_copies_in_an_output_that_is_masked),
        lease_test(test_declines_an_output_with_gaps),
        lease_test(test_a_killed_daemon_costs_no_allocation),
        lease_test(test_a_run_that_ends_late_writes_nothing),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
