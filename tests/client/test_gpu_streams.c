/* Which stream and which context ovd_dispatch works in. */
#include <semaphore.h>
#include <stdlib.h>

#include "tests/client/norm.h"
#include "tests/client/operator.h"
#include "tests/extra_cuda.h"

#define assert_cuda(call) assert_int_equal((call), CUDA_SUCCESS)

static void CUDA_CB hold_stream(void *gate)
{
    while (sem_wait(gate))
        continue;
}

static void test_a_hit_joins_its_stream_and_does_not_wait(void **state)
{
    struct fixture *fixture = *state;
    static sem_t gate;
    struct norm norm;

    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
    assert_true(norm_fill(&norm, 2));

    /* If the call waited for its stream, the test would never get to open the gate. */
    sem_init(&gate, 0, 0);
    assert_cuda(EXTRA_CUDA(cuLaunchHostFunc)(norm.call.stream, hold_stream, &gate));
    int rc = norm_dispatch(&norm, PATIENT_MS);
    CUresult on_default_stream = cuda.cuStreamQuery(NULL);
    sem_post(&gate);

    assert_ok(rc);
    assert_cuda(on_default_stream);
    assert_int_equal(norm.result.route, OVD_LEASED);
    assert_true(norm_is_right(&norm));
}

static void assert_serves_any_stream(struct fixture *fixture, enum ovd_route route)
{
    void *streams[] = {place_new_stream(), place_new_stream(), NULL, CU_STREAM_PER_THREAD};
    struct norm norm;

    norm_init(&norm, fixture->client);
    for (size_t i = 0; i < sizeof streams / sizeof *streams; i++) {
        norm.call.stream = streams[i];
        assert_comes_to_serve(&norm, route, "rms_norm");
    }
}

static void test_one_lease_serves_every_stream(void **state)
{
    assert_serves_any_stream(*state, OVD_LEASED);
    assert_int_equal(operator_counter(*state, "leases"), 1);
}

static void test_isolated_calls_on_every_stream(void **state)
{
    operator_set_policy(*state, "use: [rms_norm.*], run: isolated");
    assert_serves_any_stream(*state, OVD_ISOLATED);
}

static void *call_without_context(void *context)
{
    struct norm *norm = context;
    CUcontext current = NULL;

    norm->job.rc = cuda.cuCtxGetCurrent(&current) || current ? 1 : norm_dispatch(norm, PATIENT_MS);
    return NULL;
}

static void assert_leased_without_context(struct norm *norm)
{
    pthread_t thread;

    assert_true(norm_fill(norm, 2));
    assert_int_equal(pthread_create(&thread, NULL, call_without_context, norm), 0);
    assert_int_equal(pthread_join(thread, NULL), 0);
    assert_int_equal(norm->job.rc, 0);
    assert_int_equal(norm->result.route, OVD_LEASED);
    assert_true(norm_is_right(norm));
}

static void test_thread_with_no_context(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    norm.call.flags = OVD_CALL_WAIT;
    assert_leased_without_context(&norm);
    assert_leased_without_context(&norm);
    assert_served(&norm, OVD_LEASED, "rms_norm");
    assert_int_equal(operator_counter(fixture, "leases"), 1);
}

static void *await_without_context(void *context)
{
    struct norm *norm = context;

    norm->job.rc = ovd_await_verdicts(norm->job.client, PATIENT_MS);
    return NULL;
}

static void test_awaits_verdicts_with_no_context(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;
    pthread_t thread;

    norm_init(&norm, fixture->client);
    assert_declined(&norm, "pending");
    assert_int_equal(pthread_create(&thread, NULL, await_without_context, &norm), 0);
    assert_int_equal(pthread_join(thread, NULL), 0);
    assert_int_equal(norm.job.rc, 0);
    fixture_freeze(fixture);
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

static void test_declines_host_memory(void **state)
{
    struct fixture *fixture = *state;
    struct job_data data;
    struct norm norm;

    norm_init(&norm, fixture->client);
    data = norm.copy;
    norm_move(&norm, (char *)&data);
    norm.call.gpu = OVD_HOST;
    assert_ok(norm_dispatch(&norm, PATIENT_MS));
    assert_int_equal(norm.result.route, OVD_DECLINED);
    assert_string_equal(norm.result.reason, "device");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_a_hit_joins_its_stream_and_does_not_wait),
        lease_test(test_one_lease_serves_every_stream),
        lease_test(test_isolated_calls_on_every_stream),
        lease_test(test_thread_with_no_context),
        lease_test(test_awaits_verdicts_with_no_context),
        lease_test(test_declines_host_memory),
    };

    setenv("OVD_TEST_BACKEND", "cuda", 1);
    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
