/* ovd_dispatch while a CUDA graph is being captured. */
#include <stdlib.h>
#include <unistd.h>

#include "tests/client/norm.h"
#include "tests/client/operator.h"
#include "tests/extra_cuda.h"

#define assert_cuda(call) assert_int_equal((call), CUDA_SUCCESS)

/* Longer than libovd keeps a lease, without asking, while a better kernel is pending. */
#define RECHECK_DUE_MS 150

/* Begins a capture in the strictest mode, where a wait or an allocation on any thread breaks it. */
static void begin(const struct norm *norm)
{
    assert_cuda(EXTRA_CUDA(cuStreamBeginCapture)(norm->call.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

static CUgraphExec end(const struct norm *norm, size_t expected_nodes)
{
    CUgraphExec replay;
    CUgraph graph;
    size_t nodes = 0;

    assert_cuda(EXTRA_CUDA(cuStreamEndCapture)(norm->call.stream, &graph));
    assert_cuda(EXTRA_CUDA(cuGraphGetNodes)(graph, NULL, &nodes));
    assert_int_equal(nodes, expected_nodes);
    assert_cuda(EXTRA_CUDA(cuGraphInstantiateWithFlags)(&replay, graph, 0));
    assert_cuda(EXTRA_CUDA(cuGraphDestroy)(graph));
    return replay;
}

/* It makes no assertion, since a failure would leave the capture open for the next test. */
static int route_in_capture(struct norm *norm)
{
    return norm_dispatch(norm, PATIENT_MS) ? -1 : (int)norm->result.route;
}

static CUgraphExec capture(struct norm *norm, enum ovd_route expected)
{
    begin(norm);
    int route = route_in_capture(norm);
    CUgraphExec replay = end(norm, route > OVD_DECLINED);

    norm_check(norm, route, expected, NULL, NULL, __FILE__, __LINE__);
    return replay;
}

static void assert_replays_right(struct norm *norm, CUgraphExec replay)
{
    for (unsigned seed = 100; seed < 103; seed++) {
        assert_true(norm_fill(norm, seed));
        assert_cuda(EXTRA_CUDA(cuGraphLaunch)(replay, norm->call.stream));
        assert_true(norm_is_right(norm));
    }
}

static void test_captures_a_hit(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
    assert_int_equal(operator_holdings_of(fixture, getpid()).captured, 0);

    assert_true(norm_fill(&norm, 2));
    CUgraphExec replay = capture(&norm, OVD_LEASED);
    assert_true(norm_is_untouched(&norm));
    assert_replays_right(&norm, replay);
    assert_int_equal(operator_holdings_of(fixture, getpid()).captured, 1);
}

static void test_captures_workspace(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    operator_set_policy(fixture, "use: [workspace.*], run: leased");
    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_LEASED, "workspace");
    assert_replays_right(&norm, capture(&norm, OVD_LEASED));
    assert_int_equal(norm.allocations, 2);
}

static void test_declines_a_miss_and_goes_on(void **state)
{
    struct fixture *fixture = *state;
    struct norm hit, miss;

    norm_init(&hit, fixture->client);
    norm_init(&miss, fixture->client);
    miss.job.sizes[0]--;
    miss.call.stream = hit.call.stream;
    assert_comes_to_serve(&hit, OVD_LEASED, "rms_norm");

    begin(&hit);
    int missed = route_in_capture(&miss), route = route_in_capture(&hit);
    CUgraphExec replay = end(&hit, 1);
    norm_check(&miss, missed, OVD_DECLINED, NULL, "capturing", __FILE__, __LINE__);
    assert_int_equal(route, OVD_LEASED);
    assert_replays_right(&hit, replay);
    assert_true(norm_is_untouched(&miss));
    assert_comes_to_serve(&miss, OVD_LEASED, "rms_norm");
}

static void test_declines_an_isolated_class(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    operator_set_policy(fixture, "use: [rms_norm.*], run: isolated");
    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_ISOLATED, "rms_norm");
    capture(&norm, OVD_DECLINED);
    assert_string_equal(norm.result.reason, "capturing");
    assert_served(&norm, OVD_ISOLATED, "rms_norm");
}

/* No other test here uses the reference, so its code is loaded during this capture. */
static void test_captures_the_reference_on_a_miss(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    norm.call.flags = OVD_CALL_OR_REFERENCE;
    CUgraphExec replay = capture(&norm, OVD_REFERENCE);
    assert_string_equal(norm.result.reason, "capturing");
    assert_replays_right(&norm, replay);
}

static void test_graph_outlasts_its_lease_and_client(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
    CUgraphExec replay = capture(&norm, OVD_LEASED);

    operator_deny(fixture, "rms_norm.*", NULL, 0);
    capture(&norm, OVD_DECLINED);
    assert_declined(&norm, "operator");
    assert_replays_right(&norm, replay);
    assert_int_equal(operator_holdings_of(fixture, getpid()).captured, 1);

    ovd_close(fixture->client);
    fixture->client = NULL;
    fixture_kill(fixture);
    assert_replays_right(&norm, replay);
}

static void test_renews_a_lease_after_an_unrelated_denial(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
    uint64_t leases = operator_counter(fixture, "leases");

    operator_deny(fixture, "rms_norm.*", "n=128", 0);
    assert_replays_right(&norm, capture(&norm, OVD_LEASED));
    assert_int_equal(operator_counter(fixture, "leases"), leases + 1);
}

/*
 * A better kernel's code cannot be loaded during a capture, so asking would get the call declined.
 */
static void test_looks_for_nothing_better(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    operator_set_policy(fixture, "use: [spin.*], run: leased");
    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_LEASED, "spin");
    operator_set_policy(fixture, "use: [rms_norm.*, spin.*], run: leased");
    assert_served(&norm, OVD_LEASED, "spin");
    assert_string_equal(norm.result.reason, "pending");
    usleep(RECHECK_DUE_MS * 1000);

    uint64_t leases = operator_counter(fixture, "leases");
    assert_replays_right(&norm, capture(&norm, OVD_LEASED));
    assert_int_equal(operator_counter(fixture, "leases"), leases);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_captures_a_hit),
        lease_test(test_captures_workspace),
        lease_test(test_declines_a_miss_and_goes_on),
        lease_test(test_declines_an_isolated_class),
        lease_test(test_captures_the_reference_on_a_miss),
        lease_test(test_graph_outlasts_its_lease_and_client),
        lease_test(test_renews_a_lease_after_an_unrelated_denial),
        lease_test(test_looks_for_nothing_better),
    };

    setenv("OVD_TEST_BACKEND", "cuda", 1);
    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
