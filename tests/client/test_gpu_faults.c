/* ovd_report_faults. A trap ends a context for good, so each is in a new run of this program. */
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels/launch/cuda_driver.h"
#include "tests/client/norm.h"
#include "tests/client/operator.h"

#define EXPECT(condition)                                                       \
    do {                                                                        \
        if (!(condition)) {                                                     \
            fprintf(stderr, "not so: %s (%s)\n", #condition, ovd_last_error()); \
            return 1;                                                           \
        }                                                                       \
    } while (0)

/* The child that faults. It stops itself before and after its report, so that the test can act. */
static int be_victim(const char *socket)
{
    ovd_client *client;
    struct norm norm;
    size_t count;

    EXPECT(!ovd_connect(socket, PATIENT_MS, &client));
    norm_init(&norm, client);
    EXPECT(norm_final_route(&norm) == OVD_LEASED);
    EXPECT(norm_fill_with_magic(&norm) && !norm_dispatch(&norm, PATIENT_MS));
    EXPECT(cuda.cuStreamSynchronize(norm.call.stream) != CUDA_SUCCESS);
    raise(SIGSTOP);
    EXPECT(!ovd_report_faults(client, PATIENT_MS, &count) && count == 1);
    raise(SIGSTOP);
    EXPECT(!ovd_report_faults(client, PATIENT_MS, &count) && count == 0);
    ovd_close(client);
    return 0;
}

static void await_stop(pid_t victim)
{
    int status;

    assert_int_equal(waitpid(victim, &status, WUNTRACED), victim);
    assert_true(WIFSTOPPED(status));
}

static pid_t start_victim(struct fixture *fixture)
{
    char *arguments[] = {"test_client_gpu_faults", fixture->socket, NULL};
    pid_t victim;

    operator_set_policy(fixture, "use: [fault.*], run: leased");
    assert_int_equal(posix_spawn(&victim, "/proc/self/exe", NULL, NULL, arguments, environ), 0);
    await_stop(victim);
    return victim;
}

static void let_report(pid_t victim)
{
    assert_int_equal(kill(victim, SIGCONT), 0);
    await_stop(victim);
}

static void let_end(pid_t victim)
{
    int status;

    assert_int_equal(kill(victim, SIGCONT), 0);
    assert_int_equal(waitpid(victim, &status, 0), victim);
    assert_int_equal(status, 0);
}

static void test_the_next_process_survives(void **state)
{
    struct fixture *fixture = *state;
    pid_t victim = start_victim(fixture);
    struct norm norm;

    let_report(victim);
    let_end(victim);
    assert_int_equal(operator_count_faults(fixture), 1);

    norm_init(&norm, fixture->client);
    assert_comes_to_serve(&norm, OVD_ISOLATED, "fault");
    assert_true(norm_fill_with_magic(&norm));
    assert_ok(norm_dispatch(&norm, PATIENT_MS));
    assert_string_equal(norm.result.served_by, "reference");
    assert_true(norm_is_right(&norm));
}

/* A job that only replays graphs never learns that its connection has ended. */
static void test_reports_to_a_new_daemon(void **state)
{
    struct fixture *fixture = *state;
    pid_t victim = start_victim(fixture);

    fixture_restart(fixture);
    let_report(victim);
    let_end(victim);
    assert_int_equal(operator_count_faults(fixture), 1);
}

static void test_a_report_waits_for_the_next_daemon(void **state)
{
    struct fixture *fixture = *state;
    pid_t victim = start_victim(fixture);

    assert_int_equal(kill(fixture->daemon, SIGKILL), 0);
    assert_int_equal(waitpid(fixture->daemon, NULL, 0), fixture->daemon);
    let_report(victim);
    let_end(victim);
    fixture_start(fixture);
    assert_int_equal(operator_count_faults(fixture), 1);
}

static void test_a_cleared_report_stays_cleared(void **state)
{
    struct fixture *fixture = *state;
    pid_t victim = start_victim(fixture);

    let_report(victim);
    size_t reported = operator_count_faults(fixture);
    operator_clear_faults(fixture);
    let_end(victim);
    assert_int_equal(reported, 1);
    assert_int_equal(operator_count_faults(fixture), 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_the_next_process_survives),
        lease_test(test_reports_to_a_new_daemon),
        lease_test(test_a_report_waits_for_the_next_daemon),
        lease_test(test_a_cleared_report_stays_cleared),
    };

    setenv("OVD_TEST_BACKEND", "cuda", 1);
    if (!place_open())
        return PLACE_EXIT_SKIPPED;
    return argc > 1 ? be_victim(argv[1]) : cmocka_run_group_tests(tests, NULL, NULL);
}
