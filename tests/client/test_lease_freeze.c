/* ovd_freeze and ovd_list_choices. */
#include "tests/client/norm.h"
#include "tests/client/operator.h"

#define CHOICES_BYTES 2048

static void freeze_with_spin(struct fixture *fixture, struct norm *norm, enum ovd_route route)
{
    operator_set_policy(fixture, route == OVD_LEASED ? "use: [spin.*], run: leased"
                                                     : "use: [spin.*], run: isolated");
    norm_init(norm, fixture->client);
    assert_comes_to_serve(norm, route, "spin");
    assert_ok(ovd_freeze(fixture->client));
}

static void prove_rms_norm_elsewhere(struct fixture *fixture, enum ovd_route route)
{
    ovd_client *other;
    struct norm norm;

    assert_ok(ovd_connect(fixture->socket, PATIENT_MS, &other));
    norm_init(&norm, other);
    assert_comes_to_serve(&norm, route, "rms_norm");
    ovd_close(other);
}

static void test_takes_no_new_class(void **state)
{
    struct norm norm;

    freeze_with_spin(*state, &norm, OVD_LEASED);
    norm.job.sizes[0]--;
    assert_comes_to_serve(&norm, OVD_LEASED, "spin");
    norm.job.sizes[0] = 2;
    assert_int_equal(norm_final_route(&norm), OVD_DECLINED);
    assert_string_equal(norm.result.reason, "frozen");
}

static void test_keeps_its_kernel_when_a_better_one_comes(void **state)
{
    struct fixture *fixture = *state;
    char before[CHOICES_BYTES], after[CHOICES_BYTES];
    struct norm norm;

    freeze_with_spin(fixture, &norm, OVD_LEASED);
    ovd_list_choices(fixture->client, before, sizeof before);
    operator_set_policy(fixture, "use: [rms_norm.*, spin.*], run: leased");
    assert_served(&norm, OVD_LEASED, "spin");
    prove_rms_norm_elsewhere(fixture, OVD_LEASED);
    assert_comes_to_serve(&norm, OVD_LEASED, "spin");
    assert_string_equal(norm.result.reason, "");

    /* A new daemon must first plan the frozen override, which it would not otherwise choose. */
    fixture_restart(fixture);
    norm.job.sizes[0]--;
    assert_comes_to_serve(&norm, OVD_LEASED, "spin");
    ovd_list_choices(fixture->client, after, sizeof after);
    assert_string_equal(after, before);
}

static void test_a_denial_revokes_and_nothing_takes_its_place(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    freeze_with_spin(fixture, &norm, OVD_LEASED);
    operator_set_policy(fixture, "use: [rms_norm.*, spin.*], run: leased");
    prove_rms_norm_elsewhere(fixture, OVD_LEASED);
    operator_deny(fixture, "spin.*", NULL, 0);
    assert_declined(&norm, "operator");
    operator_remove_denials(fixture);
    assert_served(&norm, OVD_LEASED, "spin");
    operator_set_policy(fixture, "use: [rms_norm.*]");
    assert_declined(&norm, "frozen");
}

static void test_takes_no_other_kernels_isolated_run(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    freeze_with_spin(fixture, &norm, OVD_ISOLATED);
    assert_served(&norm, OVD_ISOLATED, "spin");
    operator_set_policy(fixture, "use: [rms_norm.*, spin.*], run: isolated");
    prove_rms_norm_elsewhere(fixture, OVD_ISOLATED);
    assert_declined(&norm, "frozen");
}

static void test_lists_each_class_that_is_served(void **state)
{
    struct fixture *fixture = *state;
    char text[CHOICES_BYTES], part[8];
    struct norm norm;

    assert_int_equal(ovd_list_choices(fixture->client, text, sizeof text), 0);
    norm_init(&norm, fixture->client);
    for (norm.job.sizes[0] = 4; norm.job.sizes[0] <= 6; norm.job.sizes[0]++)
        assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");

    size_t length = ovd_list_choices(fixture->client, text, sizeof text);
    assert_int_equal(length, strlen(text));
    assert_memory_equal(text, norm.result.served_by, strlen(norm.result.served_by));
    assert_contains(text, " m=4 n=64 ");
    assert_contains(text, " m=8 n=64 ");
    assert_ptr_equal(strchr(strchr(text, '\n') + 1, '\n'), text + length - 1);
    assert_int_equal(ovd_list_choices(fixture->client, NULL, 0), length);
    assert_int_equal(ovd_list_choices(fixture->client, part, sizeof part), length);
    assert_string_equal(part, "rms_nor");

    operator_deny(fixture, "rms_norm.*", NULL, 0);
    assert_ok(ovd_await_verdicts(fixture->client, PATIENT_MS));
    assert_int_equal(ovd_list_choices(fixture->client, NULL, 0), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_takes_no_new_class),
        lease_test(test_keeps_its_kernel_when_a_better_one_comes),
        lease_test(test_a_denial_revokes_and_nothing_takes_its_place),
        lease_test(test_takes_no_other_kernels_isolated_run),
        lease_test(test_lists_each_class_that_is_served),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
