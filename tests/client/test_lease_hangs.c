/* A leased kernel that hangs is reported, however its job ends. */
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "proto/fault_file.h"
#include "tests/client/operator.h"
#include "tests/client/victim.h"

#define SPINNING "use: [spin.*], run: leased, "

static void *hang(void *norm)
{
    if (norm_fill_with_magic(norm) && !norm_dispatch(norm, PATIENT_MS))
        norm_is_right(norm);
    return NULL;
}

static size_t count_watching_threads(void)
{
    size_t count = 0;
    glob_t found;

    assert_int_equal(glob("/proc/self/task/*/comm", 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        int fd = open(found.gl_pathv[i], O_RDONLY | O_CLOEXEC);
        char name[4];

        if (fd < 0)
            continue;
        count += read(fd, name, sizeof name) == sizeof name && !memcmp(name, "ovd-", sizeof name);
        close(fd);
    }
    globfree(&found);
    return count;
}

/* LeakSanitizer would count what only the ended main thread pointed to. */
static void skip_leak_check(void)
{
    _exit(0);
}

static int be_victim(const char *socket, const char *how)
{
    struct norm norm, other;
    pthread_t thread;

    victim_lease(socket, &norm);
    if (strcmp(how, "by pthread_exit") == 0) {
        atexit(skip_leak_check);
        pthread_exit(NULL);
    }
    if (strcmp(how, "after a pause") == 0) {
        assert_served(&norm, OVD_LEASED, "spin");
        eventually(count_watching_threads());
        eventually(!count_watching_threads());
        hang(&norm);
        return 1;
    }
    if (strcmp(how, "alone") == 0) {
        hang(&norm);
        return 1;
    }
    norm_init(&other, norm.job.client);
    pthread_create(&thread, NULL, hang, &norm);
    while (norm_route(&other) > OVD_DECLINED)
        usleep(10000);
    return 1;
}

static pid_t start_hanging(struct fixture *fixture, const char *policy, const char *how)
{
    operator_set_policy(fixture, policy);

    pid_t victim = victim_start(fixture, how);
    assert_int_equal(kill(victim, SIGCONT), 0);
    return victim;
}

static void assert_next_job_survives(struct fixture *fixture)
{
    struct norm norm;

    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_ISOLATED, "spin");
    assert_non_null(strstr(norm.result.detail, ": hang"));
    assert_true(norm_fill_with_magic(&norm));
    assert_ok(norm_dispatch(&norm, PATIENT_MS));
    assert_string_equal(norm.result.reason, "launch_timeout");
    assert_true(norm_is_right(&norm));
    assert_int_equal(operator_count_denials(fixture), 1);
}

static void test_the_next_job_survives(void **state)
{
    struct fixture *fixture = *state;
    pid_t victim = start_hanging(fixture, SPINNING VICTIM_TIMEOUT, "alone");

    eventually(victim_count_hangs(fixture, "longer than launch_timeout"));
    victim_kill(victim, SIGKILL);
    assert_int_equal(operator_count_denials(fixture), 0);
    assert_next_job_survives(fixture);
}

/* An abort inside a host kernel would otherwise be a crash, which needs an operator. */
static void test_one_thread_hangs_and_the_job_aborts(void **state)
{
    struct fixture *fixture = *state;
    pid_t victim = start_hanging(fixture, SPINNING VICTIM_TIMEOUT, "beside a healthy thread");

    eventually(victim_count_hangs(fixture, ""));
    victim_kill(victim, SIGABRT);
    fixture_restart(fixture);
    assert_int_equal(victim_count_hangs(fixture, ""), 1);
    assert_int_equal(operator_count_faults(fixture), 1);
}

/* Whether the victim's fault file has anything for its first lease. */
static bool has_saved_fault(const struct fixture *fixture)
{
    size_t at = offsetof(struct fault_file, entries[FAULT_FILE_THREAD_ENTRIES].fault);
    char pattern[PATH_MAX];
    uint32_t fault = 0;
    glob_t found;

    snprintf(pattern, sizeof pattern, "%s/state/jobs/*", fixture->folder);
    assert_int_equal(glob(pattern, 0, NULL, &found), 0);

    int fd = open(found.gl_pathv[0], O_RDONLY | O_CLOEXEC);
    bool has = pread(fd, &fault, sizeof fault, (off_t)at) == sizeof fault && fault;
    close(fd);
    globfree(&found);
    return has;
}

static void test_a_hang_waits_for_the_next_daemon(void **state)
{
    struct fixture *fixture = *state;

    operator_set_policy(fixture, SPINNING VICTIM_TIMEOUT);

    pid_t victim = victim_start(fixture, "alone");
    assert_int_equal(kill(fixture->daemon, SIGTERM), 0);
    assert_int_equal(waitpid(fixture->daemon, NULL, 0), fixture->daemon);
    assert_int_equal(kill(victim, SIGCONT), 0);
    eventually(has_saved_fault(fixture));
    victim_kill(victim, SIGINT);
    fixture_start(fixture);
    assert_int_equal(victim_count_hangs(fixture, ""), 1);
    assert_int_equal(operator_count_faults(fixture), 1);
}

static void test_time_in_suspension_is_no_hang(void **state)
{
    struct fixture *fixture = *state;

    fixture_need_host();

    pid_t victim = start_hanging(fixture, SPINNING "launch_timeout: 2s", "alone");
    eventually(operator_holdings_of(fixture, victim).calls == 2);
    usleep(150000);
    assert_int_equal(kill(victim, SIGSTOP), 0);
    usleep(2100000);
    assert_int_equal(kill(victim, SIGCONT), 0);
    usleep(150000);
    assert_false(has_saved_fault(fixture));
    victim_kill(victim, SIGTERM);
}

static void test_a_job_may_end_by_pthread_exit(void **state)
{
    int status;

#ifdef __SANITIZE_THREAD__
    skip(); /* the sanitizer has a thread of its own, which never ends */
#endif
    fixture_need_host();
    operator_set_policy(*state, SPINNING VICTIM_TIMEOUT);

    pid_t victim = victim_start(*state, "by pthread_exit");
    assert_int_equal(kill(victim, SIGCONT), 0);
    eventually(waitpid(victim, &status, WNOHANG) == victim);
    assert_int_equal(status, 0);
}

static void test_a_launch_starts_an_ended_watcher_again(void **state)
{
    struct fixture *fixture = *state;
    pid_t victim = start_hanging(fixture, SPINNING VICTIM_TIMEOUT, "after a pause");

    eventually(victim_count_hangs(fixture, "longer than launch_timeout"));
    victim_kill(victim, SIGKILL);
}

static void test_a_forked_child_is_watched(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    fixture_need_host();
    operator_set_policy(fixture, SPINNING VICTIM_TIMEOUT);
    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_LEASED, "spin");

    pid_t child = fork();
    if (!child) {
        hang(&norm);
        _exit(1);
    }
    eventually(victim_count_hangs(fixture, ""));
    victim_kill(child, SIGKILL);

    /* On ordinary data, the kernel earns its lease back. */
    assert_served(&norm, OVD_ISOLATED, "spin");
    for (int calls = 0; norm.result.route == OVD_ISOLATED; calls++) {
        assert_true(calls <= 1000);
        assert_true(norm_route(&norm) > OVD_DECLINED);
    }
    assert_served(&norm, OVD_LEASED, "spin");
    assert_int_equal(operator_count_faults(fixture), 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_the_next_job_survives),
        lease_test(test_one_thread_hangs_and_the_job_aborts),
        lease_test(test_a_hang_waits_for_the_next_daemon),
        lease_test(test_time_in_suspension_is_no_hang),
        lease_test(test_a_job_may_end_by_pthread_exit),
        lease_test(test_a_launch_starts_an_ended_watcher_again),
        lease_test(test_a_forked_child_is_watched),
    };

    if (!place_open())
        return PLACE_EXIT_SKIPPED;
    return argc > 2 ? be_victim(argv[1], argv[2]) : cmocka_run_group_tests(tests, NULL, NULL);
}
