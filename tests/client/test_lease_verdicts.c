/* ovd_await_verdicts. */
#include "tests/client/norm.h"
#include "tests/client/operator.h"

static void test_takes_every_lease(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    assert_ok(ovd_await_verdicts(fixture->client, PATIENT_MS));
    for (norm.job.sizes[0] = 2; norm.job.sizes[0] <= JOB_MAX_ROWS; norm.job.sizes[0] *= 2)
        assert_declined(&norm, "pending");
    assert_ok(ovd_await_verdicts(fixture->client, PATIENT_MS));
    fixture_freeze(fixture);
    for (norm.job.sizes[0] = 2; norm.job.sizes[0] <= JOB_MAX_ROWS; norm.job.sizes[0] *= 2)
        assert_served(&norm, OVD_LEASED, "rms_norm");
}

static void meet_a_denial_before_the_second_candidate(struct fixture *fixture, struct norm *norm)
{
    operator_set_policy(fixture, "use: [spin.*, rms_norm.*]");
    operator_deny(fixture, "spin.*", NULL, 0);
    norm_init(norm, fixture->client);
    assert_declined(norm, "operator");
}

static void test_waits_for_the_candidate_after_a_denied_one(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    meet_a_denial_before_the_second_candidate(fixture, &norm);
    assert_ok(ovd_await_verdicts(fixture->client, PATIENT_MS));
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

static void test_so_does_a_call_that_waits(void **state)
{
    struct norm norm;

    meet_a_denial_before_the_second_candidate(*state, &norm);
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
}

static void test_times_out(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    /* Its trial takes seven seconds. */
    operator_set_policy(fixture, "use: [always_spin.*]");
    norm_init(&norm, fixture->client);
    assert_declined(&norm, "pending");
    assert_fails(ovd_await_verdicts(fixture->client, 500), OVD_ERR_TIMEOUT, "no verdict yet");
    assert_declined(&norm, "pending");
}

static void test_asks_for_shapes_met_with_no_daemon(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    fixture_kill(fixture);
    norm_init(&norm, fixture->client);
    assert_declined(&norm, "no_daemon");
    assert_fails(ovd_await_verdicts(fixture->client, PATIENT_MS), OVD_ERR_NO_DAEMON,
                 fixture->socket);
    fixture_start(fixture);
    assert_ok(ovd_await_verdicts(fixture->client, PATIENT_MS));
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

static void test_asks_a_daemon_that_was_silent(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    fixture_freeze(fixture);
    assert_ok(norm_dispatch(&norm, BRIEF_MS));
    assert_fails_in_time(ovd_await_verdicts(fixture->client, BRIEF_MS), OVD_ERR_NO_DAEMON, "");
    fixture_thaw(fixture);
    assert_ok(ovd_await_verdicts(fixture->client, PATIENT_MS));
    norm.job.sizes[0]--;
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_takes_every_lease),
        lease_test(test_waits_for_the_candidate_after_a_denied_one),
        lease_test(test_so_does_a_call_that_waits),
        lease_test(test_times_out),
        lease_test(test_asks_for_shapes_met_with_no_daemon),
        lease_test(test_asks_a_daemon_that_was_silent),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
