/* Whatever an operator does reaches the very next call. */
#include <stdio.h>

#include "base/file.h"
#include "tests/client/norm.h"
#include "tests/client/operator.h"

static void lease(struct fixture *fixture, struct norm *norm)
{
    norm_init(norm, fixture->client);
    assert_comes_to_serve(norm, OVD_LEASED, "rms_norm");
}

static void test_a_denial_and_its_removal(void **state)
{
    struct norm norm;

    lease(*state, &norm);
    operator_deny(*state, "rms_norm.*", "n=128", 0);
    assert_served(&norm, OVD_LEASED, "rms_norm");
    operator_deny(*state, "rms_norm.*", "n=64", 0);
    assert_declined(&norm, "operator");
    operator_remove_denials(*state);
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

static void test_a_denial_that_expires(void **state)
{
    struct norm norm;

    lease(*state, &norm);
    operator_deny(*state, "rms_norm.*", NULL, 2000);
    assert_declined(&norm, "operator");
    eventually(norm_route(&norm) != OVD_DECLINED);
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

static void test_a_change_of_policy(void **state)
{
    struct norm norm;

    lease(*state, &norm);
    operator_set_policy(*state, "use: [rms_norm.*], run: isolated");
    assert_served(&norm, OVD_ISOLATED, "rms_norm");
    operator_set_policy(*state, "use: reference");
    assert_declined(&norm, "policy");
    operator_set_policy(*state, "use: [rms_norm.*]");
    assert_served(&norm, OVD_LEASED, "rms_norm");
}

static void test_a_denial_holds_once_its_daemon_is_dead(void **state)
{
    struct norm norm;

    lease(*state, &norm);
    operator_deny(*state, "rms_norm.*", NULL, 0);
    fixture_kill(*state);
    assert_declined(&norm, "no_daemon");
}

static void test_a_new_daemons_denial(void **state)
{
    struct norm norm;

    lease(*state, &norm);
    fixture_restart(*state);
    operator_deny(*state, "rms_norm.*", NULL, 0);
    assert_declined(&norm, "operator");
}

static void test_a_new_daemons_denial_in_a_new_folder(void **state)
{
    struct fixture *fixture = *state;
    char folder[PATH_MAX];
    struct norm norm;

    lease(fixture, &norm);
    fixture_kill(fixture);
    snprintf(folder, sizeof folder, "%s/ovd", fixture->folder);
    file_remove_tree(folder);
    assert_served(&norm, OVD_LEASED, "rms_norm");

    fixture_start(fixture);
    operator_deny(fixture, "rms_norm.*", NULL, 0);
    assert_declined(&norm, "operator");
    operator_remove_denials(fixture);
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_a_denial_and_its_removal),
        lease_test(test_a_denial_that_expires),
        lease_test(test_a_change_of_policy),
        lease_test(test_a_denial_holds_once_its_daemon_is_dead),
        lease_test(test_a_new_daemons_denial),
        lease_test(test_a_new_daemons_denial_in_a_new_folder),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
