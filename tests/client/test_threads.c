/* One client shared by threads, and by the children of a fork. */
#include <sys/wait.h>
#include <unistd.h>

#include "base/array.h"
#include "tests/client/job.h"

#define THREADS 16
#define ROUNDS 200

struct worker {
    struct job job;
    pthread_t thread;
    atomic_uint rounds;
    unsigned wrong, lost;
};

static struct worker workers[THREADS];
static atomic_bool stopping;

static int churn_a_buffer(ovd_client *client)
{
    ovd_buffer *buffer;
    int rc = ovd_buffer_create_host(client, 4096, PATIENT_MS, &buffer);

    return rc ? rc : ovd_buffer_release(buffer, PATIENT_MS);
}

static void *work(void *context)
{
    struct worker *worker = context;
    unsigned seed = (unsigned)(worker - workers) << 20;

    while (!stopping) {
        job_fill(&worker->job, seed++);
        int rc = seed % 8 ? 0 : churn_a_buffer(worker->job.client);
        if (!rc)
            rc = job_run(&worker->job, PATIENT_MS);
        if (rc == OVD_ERR_DISCONNECTED || rc == OVD_ERR_NO_DAEMON)
            worker->lost++;
        else if (rc || !job_is_right(&worker->job))
            worker->wrong++;
        else
            worker->rounds++;
    }
    return NULL;
}

static void start_workers(ovd_client *client)
{
    stopping = false;
    memset(workers, 0, sizeof workers);
    for (int i = 0; i < THREADS; i++) {
        job_create(&workers[i].job, client);
        workers[i].job.sizes[0] = i % JOB_MAX_ROWS + 1;
        assert_int_equal(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
    }
}

static void await_rounds(unsigned rounds)
{
    for (int i = 0; i < THREADS; i++)
        workers[i].rounds = 0;
    for (int i = 0; i < THREADS; i++)
        eventually(workers[i].rounds >= rounds);
}

/* Returns how many calls found the daemon gone. */
static unsigned stop_workers(void)
{
    unsigned wrong = 0, lost = 0;

    stopping = true;
    for (int i = 0; i < THREADS; i++) {
        pthread_join(workers[i].thread, NULL);
        wrong += workers[i].wrong;
        lost += workers[i].lost;
    }
    assert_int_equal(wrong, 0);
    return lost;
}

static void test_many_threads(void **state)
{
    struct fixture *fixture = *state;

    start_workers(fixture->client);
    await_rounds(ROUNDS);
    assert_int_equal(stop_workers(), 0);
    assert_int_equal(fixture_buffer_count(fixture), THREADS);
}

static void test_threads_ride_out_restarts(void **state)
{
    struct fixture *fixture = *state;

    start_workers(fixture->client);
    for (int i = 0; i < 3; i++) {
        await_rounds(10);
        fixture_kill(fixture);
        fixture_start(fixture);
    }
    await_rounds(10);
    assert_true(stop_workers() > 0);
    assert_int_equal(fixture_buffer_count(fixture), THREADS);
}

static void test_threads_register_a_shared_buffer_once(void **state)
{
    struct fixture *fixture = *state;
    struct job shared, jobs[THREADS];

    job_create(&shared, fixture->client);
    for (int i = 0; i < THREADS; i++) {
        job_create(&jobs[i], fixture->client);
        jobs[i].tensors[JOB_X].buffer = shared.buffer;
    }
    fixture_kill(fixture);
    fixture_start(fixture);
    for (int i = 0; i < THREADS; i++)
        job_start(&jobs[i], PATIENT_MS);
    for (int i = 0; i < THREADS; i++) {
        assert_int_equal(job_join(&jobs[i]), 0);
        assert_true(job_is_right(&jobs[i]));
    }
    assert_int_equal(fixture_buffer_count(fixture), THREADS + 1);
}

static void test_stuck_device_stalls_no_other_thread(void **state)
{
    struct fixture *fixture = *state;
    struct job stuck, other;

    fixture_need_host();
    job_create(&stuck, fixture->client);
    job_create(&other, fixture->client);
    stuck.request.device = "host1";
    stuck.request.flags = OVD_RUN_WAIT;
    job_make_spin(&stuck);
    other.request.flags = OVD_RUN_REFERENCE;
    assert_runs_right(&other);

    job_start(&stuck, PATIENT_MS);
    eventually(fixture_is_busy(fixture));
    for (unsigned seed = 0; seed < 20; seed++)
        assert_true(job_runs_right(&other, seed));
    assert_string_equal(other.result.device, "host0");
    assert_false(stuck.done);

    assert_int_equal(job_join(&stuck), 0);
    assert_true(job_is_right(&stuck));
    assert_string_equal(stuck.result.device, "host1");
}

static void test_each_thread_has_its_own_deadline_and_error(void **state)
{
    struct fixture *fixture = *state;
    struct job patient, hasty[4];

    job_create(&patient, fixture->client);
    for (size_t i = 0; i < ARRAY_COUNT(hasty); i++)
        job_create(&hasty[i], fixture->client);
    fixture_freeze(fixture);
    for (size_t i = 0; i < ARRAY_COUNT(hasty); i++) {
        job_start(&hasty[i], BRIEF_MS * (int)(i + 1));
        if (i == 1)
            job_start(&patient, PATIENT_MS);
    }
    for (size_t i = 0; i < ARRAY_COUNT(hasty); i++) {
        assert_int_equal(job_join(&hasty[i]), OVD_ERR_UNSETTLED);
        assert_contains(hasty[i].error, "ovd_settle");
    }
    fixture_thaw(fixture);
    assert_int_equal(job_join(&patient), 0);
    assert_true(job_is_right(&patient));
    assert_string_equal(patient.error, "");
}

static void assert_child_succeeds(pid_t child)
{
    int status;

    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

static void test_fork_among_busy_threads(void **state)
{
    struct fixture *fixture = *state;
    struct job job;

    job_create(&job, fixture->client);
    start_workers(fixture->client);
    await_rounds(1);
    for (unsigned seed = 0; seed < 30; seed++) {
        pid_t child = fork();
        if (child == 0) {
            bool right = job_runs_right(&job, seed) && !ovd_buffer_release(job.buffer, PATIENT_MS);
            ovd_close(fixture->client);
            _exit(!right);
        }
        assert_child_succeeds(child);
        assert_true(job_is_right(&job));
        assert_runs_right(&job);
    }
    assert_int_equal(stop_workers(), 0);
    eventually(fixture_buffer_count(fixture) == THREADS + 1);
}

static void test_idle_child_does_not_hold_the_connection(void **state)
{
    struct fixture *fixture = *state;
    struct job job;
    int gate[2];

    job_create(&job, fixture->client);
    assert_int_equal(pipe(gate), 0);
    pid_t child = fork();
    if (child == 0) {
        close(gate[1]);
        _exit((int)read(gate[0], &(char){0}, 1));
    }
    close(gate[0]);
    ovd_close(fixture->client);
    fixture->client = NULL;
    eventually(fixture_buffer_count(fixture) == 0);
    close(gate[1]);
    assert_child_succeeds(child);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(test_many_threads),
        fixture_test(test_threads_ride_out_restarts),
        fixture_test(test_threads_register_a_shared_buffer_once),
        spinning_test(test_stuck_device_stalls_no_other_thread),
        fixture_test(test_each_thread_has_its_own_deadline_and_error),
        fixture_test(test_fork_among_busy_threads),
        fixture_test(test_idle_child_does_not_hold_the_connection),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
