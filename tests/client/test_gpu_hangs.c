/* Streams that stop, with and without a leased kernel to blame, and the job beside the watcher. */
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/array.h"
#include "tests/client/operator.h"
#include "tests/client/victim.h"
#include "tests/extra_cuda.h"

#define assert_cuda(call) assert_int_equal((call), CUDA_SUCCESS)

#define SPINNING "use: [spin.*], run: leased, " VICTIM_TIMEOUT
#define LONGEST_STOP_MS 7000

/* Long enough for a stop to be noticed, and for the daemon to read of it. */
#define NOTICE_MS (VICTIM_TIMEOUT_MS + 800)

static atomic_bool may_resume;

static void CUDA_CB wait_until_told(void *limit_ms)
{
    for (uint64_t end_ns = clock_after_ms(*(int *)limit_ms);
         !may_resume && clock_now_ns() < end_ns;)
        usleep(1000);
}

/* Stops the stream as a collective would, until may_resume is set or the time has passed. */
static void stop_stream(void *stream, const int *limit_ms)
{
    assert_cuda(EXTRA_CUDA(cuLaunchHostFunc)(stream, wait_until_told, (void *)limit_ms));
}

static void stop_until_told(const struct norm *norm)
{
    static const int LIMIT_MS = LONGEST_STOP_MS;

    may_resume = false;
    stop_stream(norm->call.stream, &LIMIT_MS);
}

static void launch(struct norm *norm)
{
    assert_ok(norm_dispatch(norm, PATIENT_MS));
    assert_int_equal(norm->result.route, OVD_LEASED);
}

static void lease(struct fixture *fixture, struct norm *norm)
{
    operator_set_policy(fixture, SPINNING);
    norm_init(norm, fixture->client);
    assert_comes_to_serve(norm, OVD_LEASED, "spin");
}

/* Captures a launch, behind a stop if `stops`. */
static CUgraphExec capture(struct norm *norm, bool stops)
{
    CUgraphExec replay;
    CUgraph graph;

    assert_cuda(EXTRA_CUDA(cuStreamBeginCapture)(norm->call.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    if (stops)
        stop_until_told(norm);
    int rc = norm_dispatch(norm, PATIENT_MS);
    assert_cuda(EXTRA_CUDA(cuStreamEndCapture)(norm->call.stream, &graph));
    assert_ok(rc);
    assert_int_equal(norm->result.route, OVD_LEASED);
    assert_cuda(EXTRA_CUDA(cuGraphInstantiateWithFlags)(&replay, graph, 0));
    assert_cuda(EXTRA_CUDA(cuGraphDestroy)(graph));
    return replay;
}

/* Loading code waits for the hung kernel, and keeps the driver locked meanwhile. */
static void load_code(void)
{
    CUmodule module;

    cuda.cuModuleLoadData(&module, ".version 7.0\n.target sm_80\n.address_size 64\n"
                                   ".visible .entry nothing() { ret; }\n");
    cuda.cuModuleGetFunction(&(CUfunction){0}, module, "nothing");
}

static int be_victim(const char *socket, const char *how)
{
    struct norm norm, harmless;

    victim_lease(socket, &norm);
    norm_init(&harmless, norm.job.client);
    harmless.call.stream = norm.call.stream;
    if (strcmp(how, "resets") == 0) {
        launch(&norm);
        assert_cuda(EXTRA_CUDA(cuDevicePrimaryCtxReset)(0));
        usleep(NOTICE_MS * 1000);
        return 0;
    }
    if (strcmp(how, "waits") == 0) {
        stop_until_told(&norm);
    } else if (strcmp(how, "captures and waits") == 0) {
        capture(&norm, false);
        stop_until_told(&norm);
    } else {
        for (int i = 0; strcmp(how, "loops") == 0 && i < 50000; i++)
            launch(&norm);
        assert_true(norm_fill_with_magic(&norm));
    }
    launch(&norm);
    for (int i = 0; strcmp(how, "fills the queue") == 0 && i < 50000; i++)
        launch(&harmless);
    if (strcmp(how, "loads") == 0)
        load_code();
    cuda.cuStreamSynchronize(norm.call.stream);
    return 0;
}

static pid_t run_victim(struct fixture *fixture, const char *how)
{
    pid_t victim = victim_start(fixture, how);

    assert_int_equal(kill(victim, SIGCONT), 0);
    return victim;
}

static void assert_ends_well(pid_t victim)
{
    int status;

    assert_int_equal(waitpid(victim, &status, 0), victim);
    assert_int_equal(status, 0);
}

static void test_reports_wherever_the_job_blocks(void **state)
{
    static const char *const HOWS[] = {"loops", "fills the queue", "loads", "waits"};
    struct fixture *fixture = *state;

    operator_set_policy(fixture, SPINNING);
    for (size_t i = 0; i < ARRAY_COUNT(HOWS); i++) {
        pid_t victim = run_victim(fixture, HOWS[i]);

        print_message("the job %s\n", HOWS[i]);
        usleep(NOTICE_MS * 1000);
        eventually(victim_count_hangs(fixture, ""));
        victim_kill(victim, SIGKILL);
        eventually(!victim_count_hangs(fixture, "a stream has stopped"));
        assert_int_equal(victim_count_hangs(fixture, ""), 1);
        operator_clear_faults(fixture);
    }
}

static void test_a_hang_that_ends_stays_reported(void **state)
{
    struct fixture *fixture = *state;

    operator_set_policy(fixture, SPINNING);
    assert_ends_well(run_victim(fixture, "hangs"));
    fixture_restart(fixture);
    assert_int_equal(victim_count_hangs(fixture, "longer than launch_timeout"), 1);
}

static void test_an_innocent_stop_costs_the_job_nothing(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm, behind;

    lease(fixture, &norm);
    norm_init(&behind, fixture->client);
    behind.call.stream = norm.call.stream;
    behind.job.sizes[0] = 2;
    assert_comes_to_serve(&behind, OVD_LEASED, "spin");

    stop_until_told(&norm);
    launch(&norm);
    launch(&behind);
    eventually(victim_count_hangs(fixture, "a stream has stopped"));
    assert_int_equal(operator_count_faults(fixture), 1);
    operator_set_policy(fixture, SPINNING ", first_call: wait");
    launch(&norm);
    may_resume = true;
    eventually(!operator_count_faults(fixture));
    assert_served(&norm, OVD_LEASED, "spin");

    /* From now on the lease is timed by itself, and a stop ahead of it is not laid to it. */
    stop_until_told(&norm);
    launch(&norm);
    usleep(NOTICE_MS * 1000);
    size_t reports = operator_count_faults(fixture);
    may_resume = true;
    assert_true(norm_is_right(&norm));
    assert_int_equal(reports, 0);
}

/* The first stop makes the lease a suspect, so the launch behind the second replay is timed. */
static void test_a_stop_in_a_replay_is_reported_each_time(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    lease(fixture, &norm);

    CUgraphExec replay = capture(&norm, true);
    for (int i = 0; i < 2; i++) {
        may_resume = false;
        assert_cuda(EXTRA_CUDA(cuGraphLaunch)(replay, norm.call.stream));
        launch(&norm);
        eventually(victim_count_hangs(fixture, "a stream has stopped"));
        may_resume = true;
        eventually(!operator_count_faults(fixture));
        assert_served(&norm, OVD_LEASED, "spin");
    }
}

static void test_an_innocent_job_with_graphs_never_waits_long(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    lease(fixture, &norm);
    for (int kills = 0; kills < 3; kills++) {
        pid_t victim = run_victim(fixture, "captures and waits");

        eventually(victim_count_hangs(fixture, "a stream has stopped"));
        victim_kill(victim, SIGKILL);
        eventually(victim_count_hangs(fixture, "the job ended"));
        assert_comes_to_serve(&norm, OVD_ISOLATED, "spin");
        for (int calls = 0; norm.result.route == OVD_ISOLATED; calls++) {
            assert_true(calls <= 3000);
            assert_ok(norm_dispatch(&norm, PATIENT_MS));
        }
        assert_served(&norm, OVD_LEASED, "spin");
    }
}

static void test_a_busy_stream_has_not_stopped(void **state)
{
    static const int STEP_MS = 100;
    struct fixture *fixture = *state;
    struct norm norm;

    lease(fixture, &norm);
    may_resume = false;
    for (int ms = 0; ms < NOTICE_MS + 500; ms += STEP_MS) {
        stop_stream(norm.call.stream, &STEP_MS);
        launch(&norm);
    }
    while (cuda.cuStreamQuery(norm.call.stream) == CUDA_ERROR_NOT_READY) {
        assert_int_equal(operator_count_faults(fixture), 0);
        usleep(50000);
    }
}

/* Each capture begins with marks pending, on its own stream and on the default one. */
static void test_captures_beside_the_watcher(void **state)
{
    static const int CAPTURE_MS = 120;
    struct fixture *fixture = *state;
    struct norm norm;
    void *streams[] = {place_new_stream(), NULL, CU_STREAM_PER_THREAD};

    lease(fixture, &norm);
    assert_cuda(cuda.cuStreamCreate((CUstream *)&streams[1], CU_STREAM_DEFAULT));
    may_resume = false;
    for (size_t i = 0; i < ARRAY_COUNT(streams); i++) {
        CUgraph graph;
        size_t nodes = 0;

        norm.call.stream = NULL;
        stop_stream(NULL, &CAPTURE_MS);
        launch(&norm);
        norm.call.stream = streams[i];
        stop_stream(streams[i], &CAPTURE_MS);
        launch(&norm);

        assert_cuda(EXTRA_CUDA(cuStreamBeginCapture)(streams[i], CU_STREAM_CAPTURE_MODE_GLOBAL));
        int rc = norm_dispatch(&norm, PATIENT_MS);
        usleep(3 * CAPTURE_MS * 1000);
        assert_cuda(EXTRA_CUDA(cuStreamEndCapture)(streams[i], &graph));
        assert_ok(rc);
        assert_cuda(EXTRA_CUDA(cuGraphGetNodes)(graph, NULL, &nodes));
        assert_int_equal(nodes, 1);
        assert_cuda(EXTRA_CUDA(cuGraphDestroy)(graph));
    }

    /* The captured stream is still watched. */
    norm.call.stream = streams[0];
    stop_until_told(&norm);
    launch(&norm);
    eventually(victim_count_hangs(fixture, ""));
    may_resume = true;
    assert_true(norm_is_right(&norm));
}

static void test_streams_and_contexts_may_go(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;
    void *streams[300];

    lease(fixture, &norm);
    for (size_t i = 0; i < ARRAY_COUNT(streams); i++) {
        norm.call.stream = streams[i] = place_new_stream();
        launch(&norm);
    }
    for (size_t i = 0; i < ARRAY_COUNT(streams); i++)
        assert_cuda(EXTRA_CUDA(cuStreamDestroy)(streams[i]));
    assert_ends_well(run_victim(fixture, "resets"));
    assert_int_equal(operator_count_faults(fixture), 0);

    norm.call.stream = place_new_stream();
    stop_until_told(&norm);
    launch(&norm);
    eventually(victim_count_hangs(fixture, ""));
    may_resume = true;
    assert_true(norm_is_right(&norm));
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_reports_wherever_the_job_blocks),
        lease_test(test_a_hang_that_ends_stays_reported),
        lease_test(test_an_innocent_stop_costs_the_job_nothing),
        lease_test(test_a_stop_in_a_replay_is_reported_each_time),
        lease_test(test_an_innocent_job_with_graphs_never_waits_long),
        lease_test(test_a_busy_stream_has_not_stopped),
        lease_test(test_captures_beside_the_watcher),
        lease_test(test_streams_and_contexts_may_go),
    };

    setenv("OVD_TEST_BACKEND", "cuda", 1);
    if (!place_open())
        return PLACE_EXIT_SKIPPED;
    return argc > 2 ? be_victim(argv[1], argv[2]) : cmocka_run_group_tests(tests, NULL, NULL);
}
