/* What tells one cached lease from another, and how many there may be. */
#include <unistd.h>

#include "tests/client/norm.h"
#include "tests/client/operator.h"

#define CACHE_LIMIT 4096

/* With the daemon gone, only a call that is in the cache can be served. */
static void lease_and_kill(struct fixture *fixture, struct norm *norm)
{
    norm_init(norm, fixture->client);
    assert_comes_to_serve(norm, OVD_LEASED, "rms_norm");
    fixture_kill(fixture);
}

static void test_alignment_counts_and_the_address_does_not(void **state)
{
    struct norm norm;

    lease_and_kill(*state, &norm);
    norm_move(&norm, norm.memory + 16);
    assert_served(&norm, OVD_LEASED, "rms_norm");
    norm_move(&norm, norm.memory - 4);
    assert_declined(&norm, "no_daemon");
}

static void test_strides_count_and_how_they_are_given_does_not(void **state)
{
    struct norm norm;

    lease_and_kill(*state, &norm);
    norm.views[JOB_X].strides = (int64_t[]){JOB_COLUMNS, 1};
    assert_served(&norm, OVD_LEASED, "rms_norm");
    norm.views[JOB_X].strides = (int64_t[]){1, JOB_MAX_ROWS};
    assert_declined(&norm, "no_daemon");
}

static void test_scalars_dtypes_and_tensors_count(void **state)
{
    struct norm norm;

    lease_and_kill(*state, &norm);
    norm.job.eps.value *= 2;
    assert_declined(&norm, "no_daemon");
    norm.job.eps.value /= 2;
    norm.views[JOB_X].dtype = OVD_BF16;
    assert_declined(&norm, "no_daemon");
    norm.views[JOB_X].dtype = OVD_F32;
    norm.call.tensor_count--;
    assert_declined(&norm, "no_daemon");
    norm.call.tensor_count++;
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

static void test_the_daemon_sees_alignment_and_strides(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    operator_set_policy(fixture, "use: [spin.*], run: leased");
    operator_deny(fixture, "spin.*", "align=4", 0);
    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_LEASED, "spin");
    norm_move(&norm, norm.memory + 4);
    assert_declined(&norm, "operator");
    norm_move(&norm, norm.memory + 4);
    assert_comes_to_serve(&norm, OVD_LEASED, "spin");

    norm_move(&norm, norm.memory + 8);
    norm.views[JOB_X].strides = (int64_t[]){2 * JOB_COLUMNS, 1};
    norm.job.sizes[0] = 2;
    assert_int_equal(norm_final_route(&norm), OVD_DECLINED);
    assert_string_equal(norm.result.reason, "unsupported");
}

static void test_the_least_recently_used_goes(void **state)
{
    struct fixture *fixture = *state;
    struct norm favourite, norm;

    norm_init(&favourite, fixture->client);
    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&favourite, OVD_LEASED, "rms_norm");
    for (int i = 1; i <= CACHE_LIMIT; i++) {
        norm.job.eps.value = i;
        assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
        if (i == CACHE_LIMIT / 2)
            assert_served(&favourite, OVD_LEASED, "rms_norm");
    }
    assert_int_equal(operator_holdings_of(fixture, getpid()).shapes, CACHE_LIMIT);

    fixture_kill(fixture);
    assert_served(&favourite, OVD_LEASED, "rms_norm");
    norm.job.eps.value = 2;
    assert_served(&norm, OVD_LEASED, "rms_norm");
    norm.job.eps.value = 1;
    assert_declined(&norm, "no_daemon");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_alignment_counts_and_the_address_does_not),
        lease_test(test_strides_count_and_how_they_are_given_does_not),
        lease_test(test_scalars_dtypes_and_tensors_count),
        lease_test(test_the_daemon_sees_alignment_and_strides),
        lease_test(test_the_least_recently_used_goes),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
