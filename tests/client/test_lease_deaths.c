/* Which deaths in a host kernel are reported, and faults that wait for the next daemon. */
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/array.h"
#include "proto/ledger.h"
#include "tests/client/norm.h"
#include "tests/client/operator.h"

static void lease(struct fixture *fixture, struct norm *norm, const char *override)
{
    char policy[64];

    fixture_need_host();
    snprintf(policy, sizeof policy, "use: [%s.*], run: leased", override);
    operator_set_policy(fixture, policy);
    norm_init(norm, fixture->client);
    assert_comes_to_serve(norm, OVD_LEASED, override);
}

/* The ledger of this process's one client, or NULL. */
static struct ledger *find_ledger(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    void *start = NULL;
    char line[PATH_MAX];

    while (maps && !start && fgets(line, sizeof line, maps)) {
        if (strstr(line, "memfd:ovd-ledger"))
            sscanf(line, "%p", &start);
    }
    if (maps)
        fclose(maps);
    return start;
}

static size_t count_fault_files(const struct fixture *fixture)
{
    char pattern[PATH_MAX];
    glob_t found = {0};

    snprintf(pattern, sizeof pattern, "%s/state/jobs/*", fixture->folder);
    glob(pattern, 0, NULL, &found);

    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

static void *meet_magic(void *norm)
{
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    signal(SIGSEGV, SIG_DFL); /* cmocka would catch them */
    signal(SIGBUS, SIG_DFL);
    if (norm_fill_with_magic(norm))
        norm_dispatch(norm, PATIENT_MS);
    return NULL;
}

/* A child that ends by this signal, or with 0 by an exit, while another thread is in the kernel. */
static pid_t end_while_spinning(struct norm *norm, int number)
{
    pid_t child = fork();
    pthread_t thread;

    if (child)
        return child;

    const struct ledger *ledger = find_ledger();
    if (!ledger || pthread_create(&thread, NULL, meet_magic, norm))
        _exit(1);
    while (!ledger->records[0].running)
        sched_yield();
    if (number) {
        signal(number, SIG_DFL);
        raise(number);
    }
    _exit(0);
}

/* The child is reaped last, since an older Linux forgets how a process ended once it is reaped. */
static size_t count_faults_after(struct fixture *fixture, pid_t child, int number)
{
    siginfo_t info;

    assert_int_equal(waitid(P_PID, (id_t)child, &info, WEXITED | WNOWAIT), 0);
    assert_int_equal(info.si_status, number);

    size_t count = operator_count_faults(fixture);
    assert_int_equal(waitpid(child, NULL, 0), child);
    return count;
}

static void test_only_a_faults_signal_is_reported(void **state)
{
    static const int ENDS[] = {SIGTERM, SIGINT, SIGHUP, SIGKILL, SIGQUIT, 0};
    struct norm norm;

    lease(*state, &norm, "spin");
    for (size_t i = 0; i < ARRAY_COUNT(ENDS); i++)
        assert_int_equal(count_faults_after(*state, end_while_spinning(&norm, ENDS[i]), ENDS[i]),
                         0);
    fixture_restart(*state);
    assert_int_equal(operator_count_faults(*state), 0);
    assert_int_equal(count_faults_after(*state, end_while_spinning(&norm, SIGABRT), SIGABRT), 1);
}

/*
 * Forks a child that dies in a kernel. With `enrols`, it first makes a call, and then stops itself
 * until it is sent SIGCONT.
 */
static pid_t spawn_victim(struct norm *norm, bool enrols)
{
    pid_t child = fork();

    if (child)
        return child;
    if (enrols && norm_route(norm) == OVD_LEASED)
        raise(SIGSTOP);
    meet_magic(norm);
    _exit(0);
}

static int status_of(pid_t child)
{
    int status;

    assert_int_equal(waitpid(child, &status, WUNTRACED), child);
    return status;
}

static void assert_reported_once(struct fixture *fixture)
{
    fixture_start(fixture);
    assert_int_equal(operator_count_faults(fixture), 1);
    operator_clear_faults(fixture);
    fixture_restart(fixture);
    assert_int_equal(operator_count_faults(fixture), 0);
}

static void fault_without(struct fixture *fixture, int daemons_end)
{
    struct norm norm;

    lease(fixture, &norm, "fault");
    pid_t victim = spawn_victim(&norm, true);
    assert_true(WIFSTOPPED(status_of(victim)));
    kill(fixture->daemon, daemons_end);
    status_of(fixture->daemon);
    kill(victim, SIGCONT);
    assert_true(WIFSIGNALED(status_of(victim)));
    if (daemons_end == SIGSTOP)
        fixture_kill(fixture);
    assert_reported_once(fixture);

    assert_int_equal(count_fault_files(fixture), 1);
    ovd_close(fixture->client);
    fixture->client = NULL;
    eventually(count_fault_files(fixture) == 0);
}

static void test_a_fault_after_the_daemon_stopped(void **state)
{
    fault_without(*state, SIGTERM);
}

static void test_a_fault_after_the_daemon_was_killed(void **state)
{
    fault_without(*state, SIGKILL);
}

static void test_a_fault_while_the_daemon_was_frozen_for_good(void **state)
{
    fault_without(*state, SIGSTOP);
}

static void test_a_child_that_never_met_the_daemon(void **state)
{
    struct norm norm;

    lease(*state, &norm, "fault");
    fixture_kill(*state);
    assert_true(WIFSIGNALED(status_of(spawn_victim(&norm, false))));
    assert_reported_once(*state);
}

static void test_a_death_between_calls_with_no_daemon(void **state)
{
    struct norm norm;

    lease(*state, &norm, "fault");
    fixture_kill(*state);

    pid_t child = fork();
    if (!child)
        _exit(norm_route(&norm) != OVD_LEASED || raise(SIGKILL));
    assert_true(WIFSIGNALED(status_of(child)));
    fixture_start(*state);
    assert_int_equal(operator_count_faults(*state), 0);
}

/* This test writes the mark itself. In test_gpu_faults.c, a real fault makes it. */
static void test_a_marked_record_waits_for_the_next_daemon(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;
    size_t count;

    lease(fixture, &norm, "fault");
    fixture_kill(fixture);
    find_ledger()->records[0].fault = 700;
    assert_ok(ovd_report_faults(fixture->client, PATIENT_MS, &count));
    assert_int_equal(count, 1);
    assert_reported_once(fixture);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_only_a_faults_signal_is_reported),
        lease_test(test_a_fault_after_the_daemon_stopped),
        lease_test(test_a_fault_after_the_daemon_was_killed),
        lease_test(test_a_fault_while_the_daemon_was_frozen_for_good),
        lease_test(test_a_child_that_never_met_the_daemon),
        lease_test(test_a_death_between_calls_with_no_daemon),
        lease_test(test_a_marked_record_waits_for_the_next_daemon),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
