/* ovd_dispatch with a daemon that is missing, frozen or killed. */
#include "tests/client/norm.h"

#define SILENCE_LIMIT_MS 2000

static void test_a_daemon_that_comes_later(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    ovd_close(fixture->client);
    fixture_kill(fixture);
    assert_ok(ovd_open(fixture->socket, &fixture->client));
    norm_init(&norm, fixture->client);
    assert_declined(&norm, "no_daemon");
    assert_contains(norm.result.detail, fixture->socket);
    assert_null(ovd_backend(fixture->client));

    fixture_start(fixture);
    eventually(norm_route(&norm) != OVD_DECLINED);
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

/*
 * Only the first call may wait for the frozen daemon. If each did, the total would be far longer.
 */
static void assert_waits_once(struct fixture *fixture, struct norm *norm)
{
    const int calls = 20;
    uint64_t late_ns = clock_after_ms(calls * SILENCE_LIMIT_MS / 2);

    fixture_freeze(fixture);
    for (int i = 1; i <= calls; i++) {
        norm->job.eps.value = i;
        assert_int_equal(norm_final_route(norm), OVD_DECLINED);
        assert_string_equal(norm->result.reason, "no_daemon");
    }
    assert_true(clock_now_ns() < late_ns);
}

static void test_a_frozen_daemon(void **state)
{
    struct fixture *fixture = *state;
    struct norm held, norm;

    norm_init(&held, fixture->client);
    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&held, OVD_LEASED, "rms_norm");
    assert_waits_once(fixture, &norm);
    assert_served(&held, OVD_LEASED, "rms_norm");

    fixture_thaw(fixture);
    eventually(norm_route(&norm) != OVD_DECLINED);
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

static void test_a_daemon_frozen_from_the_start_and_then_replaced(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    ovd_close(fixture->client);
    assert_ok(ovd_open(fixture->socket, &fixture->client));
    norm_init(&norm, fixture->client);
    assert_waits_once(fixture, &norm);

    fixture_kill(fixture);
    fixture_start(fixture);
    eventually(norm_route(&norm) != OVD_DECLINED);
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

static void test_a_killed_daemon(void **state)
{
    struct fixture *fixture = *state;
    struct norm held, norm;

    norm_init(&held, fixture->client);
    norm_init(&norm, fixture->client);
    norm.job.sizes[0]--;
    assert_comes_to_serve(&held, OVD_LEASED, "rms_norm");
    int descriptors = fixture_count_descriptors(false), code = fixture_count_descriptors(true);

    for (int round = 0; round < 3; round++) {
        fixture_kill(fixture);
        norm.job.eps.value++;
        assert_declined(&norm, "no_daemon");
        assert_served(&held, OVD_LEASED, "rms_norm");
        fixture_start(fixture);
        assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
        assert_comes_to_serve(&held, OVD_LEASED, "rms_norm");
    }
    if (!place_is_gpu())
        assert_int_equal(fixture_count_descriptors(false), descriptors);
    assert_int_equal(fixture_count_descriptors(true), code);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_a_daemon_that_comes_later),
        lease_test(test_a_frozen_daemon),
        lease_test(test_a_daemon_frozen_from_the_start_and_then_replaced),
        lease_test(test_a_killed_daemon),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
