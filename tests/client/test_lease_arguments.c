/* Calls that ovd_dispatch refuses. */
#include "tests/client/norm.h"
#include "tests/client/operator.h"

/* Makes one change to a sound call, expects an error, and undoes the change. */
#define assert_refuses(norm, field, value, code, words)             \
    do {                                                            \
        __typeof__((norm)->field) before = (norm)->field;           \
        (norm)->field = (value);                                    \
        assert_fails(norm_dispatch(norm, PATIENT_MS), code, words); \
        (norm)->field = before;                                     \
    } while (0)

static void test_malformed_calls(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    assert_fails(norm_dispatch(&norm, 0), OVD_ERR_INVALID, "timeout_ms");
    assert_fails(ovd_dispatch(fixture->client, NULL, 1, &norm.result), OVD_ERR_INVALID, "NULL");
    assert_fails(ovd_dispatch(fixture->client, &norm.call, 1, NULL), OVD_ERR_INVALID, "NULL");
    assert_refuses(&norm, job.client, NULL, OVD_ERR_INVALID, "client");
    assert_refuses(&norm, call.size, 8, OVD_ERR_INVALID, "call.size");
    assert_refuses(&norm, result.size, 0, OVD_ERR_INVALID, "call_result.size");
    assert_refuses(&norm, call.flags, 1 << 30, OVD_ERR_UNSUPPORTED, "flags");
    assert_refuses(&norm, call.op, NULL, OVD_ERR_INVALID, "no name");
    assert_refuses(&norm, call.tensors, NULL, OVD_ERR_INVALID, "call.tensors");
    assert_refuses(&norm, call.tensor_count, 9, OVD_ERR_LIMIT, "at most 8");
    assert_refuses(&norm, call.scalar_count, 5, OVD_ERR_LIMIT, "at most 4");
    assert_refuses(&norm, views[JOB_X].name, "sixteen_letters_", OVD_ERR_INVALID, "at most 15");
    assert_refuses(&norm, views[JOB_X].rank, 9, OVD_ERR_INVALID, "rank");
    assert_refuses(&norm, views[JOB_X].sizes, NULL, OVD_ERR_INVALID, "no sizes");
    assert_refuses(&norm, job.eps.name, NULL, OVD_ERR_INVALID, "no name");
    assert_true(norm_is_untouched(&norm));
}

static void test_the_rest_need_a_client(void **state)
{
    size_t count = 1;
    char text[] = "x";

    (void)state;
    assert_fails(ovd_await_verdicts(NULL, 1), OVD_ERR_INVALID, "client");
    assert_fails(ovd_freeze(NULL), OVD_ERR_INVALID, "client");
    assert_fails(ovd_report_faults(NULL, 1, &count), OVD_ERR_INVALID, "client");
    assert_int_equal(count, 0);
    assert_int_equal(ovd_list_choices(NULL, text, sizeof text), 0);
    assert_string_equal(text, "");
}

static void test_declines_what_breaks_the_contract(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    norm_init(&norm, fixture->client);
    norm.views[JOB_WEIGHT].sizes = (int64_t[]){3};
    assert_declined(&norm, "invalid");
    assert_contains(norm.result.detail, "weight");
    norm.views[JOB_WEIGHT].sizes = (int64_t[]){JOB_COLUMNS};
    norm.views[JOB_X].sizes = (int64_t[]){INT64_MAX, INT64_MAX};
    assert_declined(&norm, "trouble");
    assert_contains(norm.result.detail, "2^48");
    norm_move(&norm, norm.memory + 2);
    assert_declined(&norm, "invalid");
    norm_move(&norm, norm.memory - 2);
    norm.call.op = "layer_norm";
    assert_declined(&norm, "invalid");
    assert_contains(norm.result.detail, "layer_norm");

    norm.call.op = "rms_norm";
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
}

static void *misaligned(void *context, int tensor, uint64_t bytes)
{
    (void)tensor, (void)bytes;
    return ((struct norm *)context)->workspace + 4;
}

static void assert_checks_addresses(struct fixture *fixture, enum ovd_route route)
{
    struct norm norm;

    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, route, "rms_norm");
    assert_true(norm_fill(&norm, 1));

    char *y = norm.views[JOB_Y].data;
    assert_refuses(&norm, views[JOB_Y].data, norm.memory + 16, OVD_ERR_INVALID, "'y' overlaps 'x'");
    assert_refuses(&norm, views[JOB_Y].data, y + 16, OVD_ERR_INVALID, "'y' overlaps 'rstd'");
    assert_refuses(&norm, views[JOB_X].data, NULL, OVD_ERR_INVALID, "'x' has no data");
    norm.views[JOB_Y].data = NULL;
    assert_refuses(&norm, call.allocate, NULL, OVD_ERR_INVALID, "call.allocate");
    assert_refuses(&norm, call.allocate, misaligned, OVD_ERR_INVALID, "not aligned");
    assert_true(norm_is_untouched(&norm));
    assert_served(&norm, route, "rms_norm");
}

static void test_addresses_of_a_leased_call(void **state)
{
    assert_checks_addresses(*state, OVD_LEASED);
}

static void test_addresses_of_an_isolated_call(void **state)
{
    operator_set_policy(*state, "use: [rms_norm.*], run: isolated");
    assert_checks_addresses(*state, OVD_ISOLATED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_malformed_calls),
        lease_test(test_the_rest_need_a_client),
        lease_test(test_declines_what_breaks_the_contract),
        lease_test(test_addresses_of_a_leased_call),
        lease_test(test_addresses_of_an_isolated_call),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
