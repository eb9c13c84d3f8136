/* Deadlines, settling and reconnecting, with a daemon that is slow, frozen or killed. */
#include "tests/client/job.h"

/* Sets the job up so that its next run spins at once, with no compile or trial first. */
static void prepare_to_spin(struct job *job, ovd_client *client)
{
    job_create(job, client);
    job->request.flags = OVD_RUN_WAIT;
    assert_runs_right(job);
    job_make_spin(job);
    job_spoil_outputs(job);
}

static void leave_spinning(struct fixture *fixture, struct job *job)
{
    prepare_to_spin(job, fixture->client);
    assert_fails(job_run(job, 5 * BRIEF_MS), OVD_ERR_UNSETTLED, "ovd_settle");
    assert_true(fixture_is_busy(fixture));
}

/* A device runs one request at a time, so whatever was left on it has ended by then. */
static void assert_no_more_writes(struct fixture *fixture, struct job *job)
{
    struct job barrier;

    job_spoil_outputs(job);
    job_create(&barrier, fixture->client);
    barrier.request.flags = OVD_RUN_REFERENCE;
    for (int i = 0; i < 3; i++)
        assert_runs_right(&barrier);
    assert_true(job_is_untouched(job));
}

static void test_frozen_daemon(void **state)
{
    struct fixture *fixture = *state;
    ovd_client *client = fixture->client, *second;
    ovd_buffer *buffer;
    struct job job;

    job_create(&job, client);
    assert_runs_right(&job);
    job_spoil_outputs(&job);
    assert_ok(ovd_settle(client, BRIEF_MS));

    fixture_freeze(fixture);
    assert_fails_in_time(job_run(&job, BRIEF_MS), OVD_ERR_UNSETTLED, "may still write");
    assert_fails_in_time(job_run(&job, BRIEF_MS), OVD_ERR_UNSETTLED, "not sent");
    assert_fails_in_time(ovd_settle(client, BRIEF_MS), OVD_ERR_UNSETTLED, "may still write");
    assert_fails_in_time(ovd_buffer_create_host(client, 4096, BRIEF_MS, &buffer), OVD_ERR_TIMEOUT,
                         "reply");
    assert_fails_in_time(ovd_buffer_create_device(client, NULL, 4096, BRIEF_MS, &buffer),
                         OVD_ERR_TIMEOUT, "reply");
    assert_fails_in_time(ovd_connect(fixture->socket, BRIEF_MS, &second), OVD_ERR_TIMEOUT,
                         fixture->socket);

    fixture_thaw(fixture);
    assert_ok(ovd_settle(client, PATIENT_MS));
    assert_true(job_is_untouched(&job));
    assert_no_more_writes(fixture, &job);
    assert_runs_right(&job);
    eventually(!job_run(&job, PATIENT_MS) && fixture_buffer_count(fixture) == 2);
}

static void test_settle_waits_for_a_running_kernel(void **state)
{
    struct fixture *fixture = *state;
    struct job job;

    leave_spinning(fixture, &job);
    assert_fails_in_time(ovd_settle(fixture->client, BRIEF_MS), OVD_ERR_UNSETTLED, "may still");
    assert_ok(ovd_settle(fixture->client, PATIENT_MS));
    assert_no_more_writes(fixture, &job);
}

static void test_daemon_frozen_over_a_running_kernel(void **state)
{
    struct fixture *fixture = *state;
    struct job job;

    leave_spinning(fixture, &job);
    fixture_freeze(fixture);
    assert_fails_in_time(ovd_settle(fixture->client, BRIEF_MS), OVD_ERR_UNSETTLED, "may still");
    fixture_thaw(fixture);
    assert_ok(ovd_settle(fixture->client, PATIENT_MS));
    assert_no_more_writes(fixture, &job);
}

static void test_run_waits_for_its_buffers_to_settle(void **state)
{
    struct fixture *fixture = *state;
    struct job job, elsewhere;

    fixture_need_host();
    job_create(&elsewhere, fixture->client);
    elsewhere.request.device = "host1";
    elsewhere.request.flags = OVD_RUN_REFERENCE;
    assert_runs_right(&elsewhere);
    leave_spinning(fixture, &job);
    assert_runs_right(&elsewhere);
    assert_true(fixture_is_busy(fixture));

    /*
     * The other device is idle, so only libovd keeps this run from racing with the unsettled one.
     */
    job.request = elsewhere.request;
    job.request.tensors = job.tensors;
    assert_runs_right(&job);
    assert_false(fixture_is_busy(fixture));
}

static void test_queued_request_times_out_settled(void **state)
{
    struct fixture *fixture = *state;
    struct job spinning, queued;

    job_create(&queued, fixture->client);
    queued.request.flags = OVD_RUN_REFERENCE;
    prepare_to_spin(&spinning, fixture->client);
    job_start(&spinning, PATIENT_MS);
    eventually(fixture_is_busy(fixture));
    assert_fails(job_run(&queued, 5 * BRIEF_MS), OVD_ERR_TIMEOUT, "");
    assert_int_equal(job_join(&spinning), 0);
    assert_true(job_is_untouched(&queued));
}

static void test_death_of_the_daemon_settles(void **state)
{
    struct fixture *fixture = *state;
    struct job job;

    leave_spinning(fixture, &job);
    fixture_kill(fixture);
    assert_ok(ovd_settle(fixture->client, PATIENT_MS));
    fixture_start(fixture);
    assert_no_more_writes(fixture, &job);
}

static void test_call_in_flight_learns_of_the_death(void **state)
{
    struct fixture *fixture = *state;
    struct job job;

    prepare_to_spin(&job, fixture->client);
    job_start(&job, PATIENT_MS);
    eventually(fixture_is_busy(fixture));
    fixture_kill(fixture);
    assert_int_equal(job_join(&job), OVD_ERR_DISCONNECTED);
    assert_contains(job.error, fixture->socket);
    assert_ok(ovd_settle(fixture->client, BRIEF_MS));
}

static void test_reconnects_with_buffers_intact(void **state)
{
    struct fixture *fixture = *state;
    struct job job, unused;

    job_create(&job, fixture->client);
    job_create(&unused, fixture->client);
    assert_runs_right(&job);
    struct job_data before = *job.data;

    fixture_kill(fixture);
    fixture_start(fixture);
    assert_runs_right(&job);
    assert_memory_equal(job.data->x, before.x, sizeof before.x);

    /* Its old id may now be another buffer's. */
    assert_ok(ovd_buffer_release(unused.buffer, PATIENT_MS));
    assert_runs_right(&job);

    fixture_kill(fixture);
    assert_fails(job_run(&job, PATIENT_MS), OVD_ERR_NO_DAEMON, fixture->socket);
    fixture_start(fixture);
    assert_runs_right(&job);
    assert_int_equal(fixture_buffer_count(fixture), 1);

    fixture_kill(fixture);
    assert_ok(ovd_buffer_release(job.buffer, PATIENT_MS));
}

static void test_device_buffer_outlives_executor_and_daemon(void **state)
{
    struct fixture *fixture = *state;
    ovd_buffer *buffer;
    struct job job;
    void *memory;

    fixture_need_host();
    assert_ok(
        ovd_buffer_create_device(fixture->client, NULL, sizeof *job.data, PATIENT_MS, &buffer));
    assert_ok(ovd_buffer_map(buffer, &memory));
    job_init(&job, fixture->client, buffer, memory);
    assert_runs_right(&job);
    fixture_kill_executor(fixture);
    assert_runs_right(&job);
    fixture_kill(fixture);
    fixture_start(fixture);
    assert_runs_right(&job);
}

static void fill_the_socket(ovd_client *client)
{
    static char padding[2000];
    struct ovd_request request = {.size = sizeof request, .op = padding};

    memset(padding, 'a', sizeof padding - 1);
    eventually(ovd_run(client, &request, 1, NULL) == OVD_ERR_TIMEOUT &&
               ovd_run(client, &request, BRIEF_MS, NULL) == OVD_ERR_TIMEOUT);
}

static void test_release_that_timed_out_still_happens(void **state)
{
    struct fixture *fixture = *state;
    struct job kept, sent, unsent;

    job_create(&kept, fixture->client);
    job_create(&sent, fixture->client);
    job_create(&unsent, fixture->client);
    fixture_freeze(fixture);
    assert_fails_in_time(ovd_buffer_release(sent.buffer, BRIEF_MS), OVD_ERR_TIMEOUT, "reply");
    fill_the_socket(fixture->client);
    assert_fails_in_time(ovd_buffer_release(unsent.buffer, BRIEF_MS), OVD_ERR_TIMEOUT, "not sent");
    assert_fails_in_time(job_run(&kept, BRIEF_MS), OVD_ERR_TIMEOUT, "not sent");

    fixture_thaw(fixture);
    assert_ok(ovd_settle(fixture->client, PATIENT_MS));
    assert_runs_right(&kept);
    eventually(fixture_buffer_count(fixture) == 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(test_frozen_daemon),
        spinning_test(test_settle_waits_for_a_running_kernel),
        spinning_test(test_daemon_frozen_over_a_running_kernel),
        spinning_test(test_run_waits_for_its_buffers_to_settle),
        spinning_test(test_queued_request_times_out_settled),
        spinning_test(test_death_of_the_daemon_settles),
        spinning_test(test_call_in_flight_learns_of_the_death),
        fixture_test(test_reconnects_with_buffers_intact),
        fixture_test(test_device_buffer_outlives_executor_and_daemon),
        fixture_test(test_release_that_timed_out_still_happens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
