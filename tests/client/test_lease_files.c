/* Whatever happens to the daemon's files, a job survives, and every denial still reaches it. */
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/array.h"
#include "base/file.h"
#include "proto/generation.h"
#include "tests/client/norm.h"
#include "tests/client/operator.h"

static char path[PATH_MAX];
static uint64_t first_number;

static bool read_first_number(void)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t got = read(fd, &first_number, sizeof first_number);

    close(fd);
    return got == sizeof first_number;
}

static void lease(struct fixture *fixture, struct norm *norm)
{
    norm_init(norm, fixture->client);
    assert_comes_to_serve(norm, OVD_LEASED, "rms_norm");
    snprintf(path, sizeof path, "%s" GENERATION_SUFFIX, fixture->socket);
    eventually(read_first_number());
}

static void empty(void)
{
    assert_int_equal(truncate(path, 0), 0);
}

static void write_first_number(void)
{
    int fd = open(path, O_WRONLY | O_TRUNC | O_CLOEXEC);

    assert_int_equal(write(fd, &first_number, sizeof first_number), sizeof first_number);
    close(fd);
}

static void replace(void)
{
    struct error err;

    assert_int_equal(file_replace(path, &first_number, sizeof first_number, &err), 0);
}

static void remove_it(void)
{
    assert_int_equal(unlink(path), 0);
}

static void (*const DAMAGES[])(void) = {empty, write_first_number, replace, remove_it};

static bool is_there(void)
{
    return access(path, F_OK) == 0;
}

static void test_damage_under_a_running_daemon(void **state)
{
    struct norm norm;

    for (size_t i = 0; i < ARRAY_COUNT(DAMAGES); i++) {
        lease(*state, &norm);
        DAMAGES[i]();
        assert_served(&norm, OVD_LEASED, "rms_norm");
        operator_deny(*state, "rms_norm.*", NULL, 0);
        eventually(is_there());
        DAMAGES[i]();
        assert_declined(&norm, "operator");
        operator_remove_denials(*state);
    }
}

static void test_damage_after_a_daemon_that_the_job_never_met(void **state)
{
    struct norm norm;

    for (size_t i = 0; i < ARRAY_COUNT(DAMAGES); i++) {
        lease(*state, &norm);
        fixture_restart(*state);
        operator_deny(*state, "rms_norm.*", NULL, 0);
        fixture_kill(*state);
        DAMAGES[i]();
        assert_declined(&norm, "no_daemon");
        fixture_start(*state);
        operator_remove_denials(*state);
        eventually(norm_route(&norm) == OVD_LEASED);
    }
}

static void test_leases_outlast_a_daemon_that_made_a_new_file(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;

    lease(fixture, &norm);
    fixture_freeze(fixture);
    remove_it();
    assert_int_equal(unlink(fixture->socket), 0);
    fixture_thaw(fixture);
    eventually(access(fixture->socket, F_OK) == 0);
    assert_int_equal(kill(fixture->daemon, SIGTERM), 0);
    assert_int_equal(waitpid(fixture->daemon, NULL, 0), fixture->daemon);
    assert_served(&norm, OVD_LEASED, "rms_norm");

    fixture_start(fixture);
    operator_deny(fixture, "rms_norm.*", NULL, 0);
    assert_declined(&norm, "operator");
}

static void test_an_emptied_fault_file(void **state)
{
    struct fixture *fixture = *state;
    struct norm norm;
    glob_t found;

    lease(fixture, &norm);
    snprintf(path, sizeof path, "%s/state/jobs/*", fixture->folder);
    assert_int_equal(glob(path, 0, NULL, &found), 0);
    assert_int_equal(truncate(found.gl_pathv[0], 0), 0);
    globfree(&found);
    assert_served(&norm, OVD_LEASED, "rms_norm");
    fixture_restart(fixture);
    assert_comes_to_serve(&norm, OVD_LEASED, "rms_norm");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        lease_test(test_damage_under_a_running_daemon),
        lease_test(test_damage_after_a_daemon_that_the_job_never_met),
        lease_test(test_leases_outlast_a_daemon_that_made_a_new_file),
        lease_test(test_an_emptied_fault_file),
    };

    return place_open() ? cmocka_run_group_tests(tests, NULL, NULL) : PLACE_EXIT_SKIPPED;
}
