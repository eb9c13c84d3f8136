/*
 * Many threads in ovd_dispatch, while the daemon's policy and denials change and it is restarted.
 */
#include "tests/client/norm.h"
#include "tests/client/operator.h"

#define THREADS 8

struct worker {
    struct norm norm;
    pthread_t thread;
    atomic_int last_route;
    atomic_uint calls, failures;
};

/* Static, so that threads that outlive a failed test do no harm. */
static struct worker workers[THREADS];
static atomic_bool stop;

static void *work(void *context)
{
    struct worker *worker = context;
    ovd_client *client = worker->norm.job.client;

    /* This first call gives the thread a GPU context, which its own copies need. */
    worker->failures += norm_dispatch(&worker->norm, PATIENT_MS) != 0;
    for (unsigned i = 0; !stop; i++) {
        char choices[64];

        worker->norm.job.sizes[0] = JOB_MAX_ROWS - i % 3;
        worker->last_route = norm_route(&worker->norm);
        worker->failures += worker->last_route < 0;
        worker->calls++;
        if (i % 16 == 0) {
            ovd_list_choices(client, choices, sizeof choices);
            worker->failures += ovd_report_faults(client, PATIENT_MS, NULL) != 0;
        }
        /* The daemon and its compilers need a share of the processors. */
        fixture_pause(CLOCK_NEVER, "");
    }
    return NULL;
}

static void start(struct fixture *fixture)
{
    stop = false;
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (struct worker){.last_route = -1};
        norm_init(&workers[i].norm, fixture->client);
        assert_int_equal(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
    }
}

static void finish(void)
{
    stop = true;
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_join(workers[i].thread, NULL), 0);
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(workers[i].failures, 0);
}

/* A call in progress may have begun before the change, so this checks the call after it. */
static bool all_take_next(enum ovd_route route)
{
    bool all = true;

    for (int i = 0; i < THREADS; i++) {
        unsigned calls = workers[i].calls;

        eventually(workers[i].calls >= calls + 2);
        all &= workers[i].last_route == (int)route;
    }
    return all;
}

static void test_denials_and_policies(void **state)
{
    struct fixture *fixture = *state;
    int stale = 0;

    start(fixture);
    for (int round = 0; round < 5; round++) {
        operator_set_policy(fixture,
                            round % 2 ? "use: [rms_norm.*], run: isolated" : "use: [rms_norm.*]");
        eventually(all_take_next(round % 2 ? OVD_ISOLATED : OVD_LEASED));
        operator_deny(fixture, "rms_norm.*", NULL, 0);
        stale += !all_take_next(OVD_DECLINED);
        operator_remove_denials(fixture);
    }
    finish();
    assert_int_equal(stale, 0);
}

static void assert_rides_out_restarts(struct fixture *fixture, enum ovd_route route)
{
    start(fixture);
    for (int round = 0; round < 3; round++) {
        eventually(all_take_next(route));
        fixture_kill(fixture);
        fixture_start(fixture);
    }
    assert_ok(ovd_await_verdicts(fixture->client, PATIENT_MS));
    eventually(all_take_next(route));
    finish();
}

static void test_restarts_with_leases(void **state)
{
    assert_rides_out_restarts(*state, OVD_LEASED);
}

static void test_restarts_with_isolated_calls(void **state)
{
    operator_set_policy(*state, "use: [rms_norm.*], run: isolated");
    assert_rides_out_restarts(*state, OVD_ISOLATED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_denials_and_policies),
        lease_test(test_restarts_with_leases),
        lease_test(test_restarts_with_isolated_calls),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
