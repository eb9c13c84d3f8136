/* A forked child's leases, and a child that dies in one. A child cannot use its parent's GPU. */
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/client/norm.h"
#include "tests/client/operator.h"

static pid_t spawn(bool (*work)(struct norm *norm), struct norm *norm)
{
    pid_t child = fork();

    if (child == 0)
        _exit(!work(norm));
    assert_true(child > 0);
    return child;
}

/* Waits until the child has ended or stopped. */
static int status_of(pid_t child)
{
    int status;

    assert_int_equal(waitpid(child, &status, WUNTRACED), child);
    return status;
}

static void prove(struct fixture *fixture, struct norm *norm, enum ovd_route route, const char *by)
{
    norm_init(norm, fixture->client);
    assert_comes_to_serve(norm, route, by);
}

static bool is_leased(struct norm *norm)
{
    return norm_route(norm) == OVD_LEASED;
}

static void test_keeps_host_leases_with_no_daemon(void **state)
{
    struct norm norm;

    fixture_need_host();
    prove(*state, &norm, OVD_LEASED, "rms_norm");
    fixture_kill(*state);
    assert_int_equal(status_of(spawn(is_leased, &norm)), 0);
}

static bool call_and_meet_a_denial(struct norm *norm)
{
    int leased = 0;

    for (int i = 0; i < 3; i++)
        leased += is_leased(norm);
    raise(SIGSTOP);
    return leased == 3 && norm_route(norm) == OVD_DECLINED;
}

static void test_has_a_ledger_of_its_own(void **state)
{
    struct norm norm;

    fixture_need_host();
    prove(*state, &norm, OVD_LEASED, "rms_norm");
    pid_t child = spawn(call_and_meet_a_denial, &norm);
    assert_true(WIFSTOPPED(status_of(child)));
    struct operator_holdings of_child = operator_holdings_of(*state, child);
    operator_deny(*state, "rms_norm.*", NULL, 0);
    kill(child, SIGCONT);
    assert_int_equal(status_of(child), 0);

    struct operator_holdings of_parent = operator_holdings_of(*state, getpid());
    assert_true(of_child.calls == 3 && of_child.shapes == 1);
    assert_true(of_parent.calls == 1 && of_parent.shapes == 1);
}

static struct rlimit usual_limit;

static bool is_leased_and_closes(struct norm *norm)
{
    bool leased = !setrlimit(RLIMIT_NOFILE, &usual_limit) && is_leased(norm);

    ovd_close(norm->job.client);
    return leased;
}

static void test_spares_the_parents_ledger_if_it_cannot_make_one(void **state)
{
    struct norm norm;

    fixture_need_host();
    prove(*state, &norm, OVD_LEASED, "rms_norm");
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &usual_limit), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, usual_limit.rlim_max}), 0);
    pid_t child = spawn(is_leased_and_closes, &norm);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &usual_limit), 0);
    assert_int_equal(status_of(child), 0);

    struct operator_holdings holdings = operator_holdings_of(*state, getpid());
    assert_int_equal(holdings.calls, 1);
    assert_int_equal(holdings.shapes, 1);
}

static bool runs_isolated_often(struct norm *norm)
{
    for (int i = 0; i < 200; i++)
        if (norm_route(norm) != OVD_ISOLATED)
            return false;
    return true;
}

static int descriptors_before;

/* The files are its ledger, the generation file and a fault file. */
static bool holds_only_its_files_and_runs(struct norm *norm)
{
    norm->job.eps.value *= 2;
    return fixture_count_descriptors(false) == descriptors_before + 3 &&
           norm_final_route(norm) == OVD_ISOLATED && runs_isolated_often(norm);
}

static void test_has_staging_buffers_of_its_own(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    fixture_need_host();
    descriptors_before = fixture->descriptors;
    operator_set_policy(fixture, "use: [rms_norm.*], run: isolated");
    prove(fixture, &norm, OVD_ISOLATED, "rms_norm");
    pid_t child = spawn(holds_only_its_files_and_runs, &norm);
    bool right = runs_isolated_often(&norm);
    assert_int_equal(status_of(child), 0);
    assert_true(right);
}

/* True only if the daemon kept the fault from this process. */
static bool meets_the_fault(struct norm *norm)
{
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    signal(SIGSEGV, SIG_DFL); /* cmocka would catch them */
    signal(SIGBUS, SIG_DFL);
    return norm_fill_with_magic(norm) && !norm_dispatch(norm, PATIENT_MS) &&
           norm->result.route == OVD_ISOLATED && norm_is_right(norm);
}

static void test_dies_in_a_kernel_only_once(void **state)
{
    struct norm norm;

    fixture_need_host();
    operator_set_policy(*state, "use: [fault.*], run: leased");
    prove(*state, &norm, OVD_LEASED, "fault");
    assert_true(WIFSIGNALED(status_of(spawn(meets_the_fault, &norm))));
    assert_int_equal(operator_count_faults(*state), 1);
    assert_served(&norm, OVD_ISOLATED, "fault");
    assert_int_equal(status_of(spawn(meets_the_fault, &norm)), 0);
    assert_declined(&norm, "launch_fault");
}

static bool dies_between_calls(struct norm *norm)
{
    return is_leased(norm) && raise(SIGKILL);
}

static void test_a_death_elsewhere_is_not_reported(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;
    size_t count;

    fixture_need_host();
    prove(fixture, &norm, OVD_LEASED, "rms_norm");
    assert_true(WIFSIGNALED(status_of(spawn(dies_between_calls, &norm))));
    assert_ok(ovd_report_faults(fixture->client, PATIENT_MS, &count));
    assert_int_equal(count, 0);
    assert_int_equal(operator_count_faults(fixture), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_keeps_host_leases_with_no_daemon),
        lease_test(test_has_a_ledger_of_its_own),
        lease_test(test_spares_the_parents_ledger_if_it_cannot_make_one),
        lease_test(test_has_staging_buffers_of_its_own),
        lease_test(test_dies_in_a_kernel_only_once),
        lease_test(test_a_death_elsewhere_is_not_reported),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
