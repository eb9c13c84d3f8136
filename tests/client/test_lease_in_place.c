/* Calls of ovd_dispatch in which y is x. */
#include "tests/client/norm.h"
#include "tests/client/operator.h"

/* The tensors must be filled. Checks the route, and that x then holds y, or is as it was. */
static void assert_in_place(struct norm *norm, enum ovd_route route)
{
    struct job_data after;
    void *y = norm->views[JOB_Y].data;

    norm->views[JOB_Y].data = norm->views[JOB_X].data;
    norm->call.flags |= OVD_CALL_WAIT;
    assert_ok(norm_dispatch(norm, PATIENT_MS));
    norm->views[JOB_Y].data = y;
    assert_int_equal(norm->result.route, route);
    assert_true(place_get(&after, norm->memory, sizeof after, norm->call.stream));
    if (route == OVD_DECLINED) {
        assert_memory_equal(&after, &norm->copy, sizeof after);
        return;
    }
    assert_memory_equal(after.y, norm->copy.y, sizeof after.y);
    memcpy(norm->copy.y, after.x, sizeof after.x);
    memcpy(norm->copy.rstd, after.rstd, sizeof after.rstd);
    assert_true(job_is_right(&norm->job));
}

static void assert_takes_turns(struct norm *norm, enum ovd_route route)
{
    for (unsigned seed = 0; seed < 3; seed++) {
        assert_true(norm_fill(norm, seed));
        assert_in_place(norm, route);
        assert_comes_to_serve(norm, route, NULL);
    }
}

static void test_leased(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    assert_takes_turns(&norm, OVD_LEASED);
    assert_int_equal(operator_counter(fixture, "trials"), 2);
}

static void test_isolated_with_the_output_first(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    operator_set_policy(fixture, "use: [rms_norm.*], run: isolated");
    norm_init(&norm, fixture->client);
    assert_takes_turns(&norm, OVD_ISOLATED);

    struct ovd_view views[] = {norm.views[JOB_Y], norm.views[JOB_RSTD], norm.views[JOB_WEIGHT],
                               norm.views[JOB_X]};
    views[0].data = views[3].data;
    norm.call.tensors = views;
    assert_true(norm_fill(&norm, 9));
    assert_in_place(&norm, OVD_ISOLATED);
    assert_int_equal(operator_counter(fixture, "trials"), 2);
}

static void test_the_reference_needs_no_daemon(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    fixture_kill(fixture);
    norm.call.flags = OVD_CALL_OR_REFERENCE;
    assert_takes_turns(&norm, OVD_REFERENCE);
    fixture_start(fixture);
}

static void test_a_lease_for_separate_tensors_does_not_cover_it(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    operator_deny(fixture, "rms_norm.*", "in_place=yes", 0);
    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
    assert_true(norm_fill(&norm, 1));
    assert_in_place(&norm, OVD_DECLINED);
    assert_string_equal(norm.result.reason, "operator");
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

/* With one row, the override sees the magic value before it writes over it. */
static void test_a_fault_leaves_the_reference_the_original(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    operator_set_policy(fixture, "use: [fault.*]");
    norm_init(&norm, fixture->client);
    norm.job.sizes[0] = 1;
    assert_true(norm_fill_with_magic(&norm));
    assert_in_place(&norm, OVD_ISOLATED);
    assert_string_equal(norm.result.reason, "launch_fault");
}

static void test_no_other_tensor_may_be_written_over(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    norm.call.flags = OVD_CALL_OR_REFERENCE;
    norm.views[JOB_RSTD].data = norm.views[JOB_X].data;
    assert_fails(norm_dispatch(&norm, PATIENT_MS), OVD_ERR_INVALID, "'rstd' overlaps 'x'");

    norm_move(&norm, norm.memory);
    norm.views[JOB_Y].data = norm.views[JOB_X].data;
    norm.views[JOB_Y].strides = (int64_t[]){1, JOB_MAX_ROWS};
    assert_fails(norm_dispatch(&norm, PATIENT_MS), OVD_ERR_INVALID, "same address, dtype and");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_leased),
        lease_test(test_isolated_with_the_output_first),
        lease_test(test_the_reference_needs_no_daemon),
        lease_test(test_a_lease_for_separate_tensors_does_not_cover_it),
        lease_test(test_a_fault_leaves_the_reference_the_original),
        lease_test(test_no_other_tensor_may_be_written_over),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
