/* Finding a daemon, and failing to. */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/text.h"
#include "tests/client/job.h"

#define NOBODY 65534

static void test_describes_the_daemon(void **state)
{
    struct fixture *fixture = *state;

    assert_string_equal(ovd_version(), OVD_VERSION);
    assert_string_equal(ovd_backend(fixture->client), fixture_backend());
    fixture_need_host();
    assert_string_equal(ovd_device_name(fixture->client, 0), "host0");
    assert_string_equal(ovd_device_name(fixture->client, 1), "host1");
    assert_null(ovd_device_name(fixture->client, 2));
}

static void connect_by_default(void)
{
    ovd_client *client;

    assert_ok(ovd_connect(NULL, PATIENT_MS, &client));
    ovd_close(client);
}

static void test_takes_the_socket_from_the_environment(void **state)
{
    struct fixture *fixture = *state;
    char missing[PATH_MAX];
    ovd_client *client;

    setenv("XDG_RUNTIME_DIR", fixture->folder, 1);
    unsetenv("OVD_SOCKET");
    connect_by_default();
    setenv("OVD_SOCKET", "", 1);
    connect_by_default();

    snprintf(missing, sizeof missing, "%s/missing", fixture->folder);
    setenv("OVD_SOCKET", missing, 1);
    assert_fails(ovd_connect(NULL, PATIENT_MS, &client), OVD_ERR_NO_DAEMON, missing);
    assert_null(client);

    setenv("XDG_RUNTIME_DIR", missing, 1);
    setenv("OVD_SOCKET", fixture->socket, 1);
    connect_by_default();
}

static void test_relative_path_survives_chdir(void **state)
{
    struct fixture *fixture = *state;
    ovd_client *client;
    struct job job;

    assert_int_equal(chdir(fixture->folder), 0);
    assert_ok(ovd_connect("ovd/ovd.sock", PATIENT_MS, &client));
    assert_int_equal(chdir("ovd"), 0);
    fixture_kill(fixture);
    fixture_start(fixture);
    job_create(&job, client);
    assert_runs_right(&job);
    ovd_close(client);
}

static void test_refuses_bad_arguments(void **state)
{
    struct fixture *fixture = *state;
    char path[200];
    ovd_client *client;

    snprintf(path, sizeof path, "%s/%0150d", fixture->folder, 0);
    assert_fails(ovd_connect(path, BRIEF_MS, &client), OVD_ERR_INVALID, "expected 1 to 107");
    assert_fails(ovd_connect("", BRIEF_MS, &client), OVD_ERR_INVALID, "0 bytes");
    assert_fails(ovd_connect(fixture->socket, 0, &client), OVD_ERR_INVALID, "timeout_ms is 0");
    assert_fails(ovd_connect(fixture->socket, BRIEF_MS, NULL), OVD_ERR_INVALID, "NULL");
    assert_fails(ovd_settle(NULL, BRIEF_MS), OVD_ERR_INVALID, "NULL");

    snprintf(path, sizeof path, "%s/\033[2J", fixture->folder);
    assert_fails(ovd_connect(path, BRIEF_MS, &client), OVD_ERR_NO_DAEMON, "/?[2J");
}

static void test_stale_socket_is_no_daemon(void **state)
{
    struct fixture *fixture = *state;
    ovd_client *client;

    close(fixture_listen(fixture->socket, 1));
    assert_fails(ovd_connect(fixture->socket, PATIENT_MS, &client), OVD_ERR_NO_DAEMON, "refused");
}

static void test_full_backlog_times_out(void **state)
{
    struct fixture *fixture = *state;
    int listener = fixture_listen(fixture->socket, 1);
    ovd_client *client;

    assert_fails_in_time(ovd_connect(fixture->socket, BRIEF_MS, &client), OVD_ERR_TIMEOUT,
                         "no handshake");
    for (int i = 0; i < 4; i++)
        assert_fails_in_time(ovd_connect(fixture->socket, BRIEF_MS, &client), OVD_ERR_TIMEOUT,
                             fixture->socket);
    assert_contains(ovd_last_error(), "no connection was accepted");
    close(listener);
}

/* ---- The search, with the test's folder as the root so that it meets no real daemon ---- */

struct search {
    bool confined;
    int rc;
    char error[1024];
};

static bool confine(const char *folder)
{
    if (geteuid() == 0)
        return !chroot(folder) && !chdir("/") && !setuid(NOBODY);
    return !unshare(CLONE_NEWUSER) && !chroot(folder) && !chdir("/");
}

static struct search search_confined(const struct fixture *fixture, const char *runtime)
{
    struct search *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    assert_int_equal(chmod(fixture->folder, 0755), 0);
    pid_t child = fork();
    if (child == 0) {
        ovd_client *client;

        unsetenv("OVD_SOCKET");
        setenv("XDG_RUNTIME_DIR", runtime, 1);
        shared->confined = confine(fixture->folder);
        if (shared->confined)
            shared->rc = ovd_connect(NULL, BRIEF_MS, &client);
        text_copy(shared->error, sizeof shared->error, ovd_last_error());
        _exit(0);
    }
    assert_int_equal(waitpid(child, NULL, 0), child);

    struct search search = *shared;
    munmap(shared, sizeof *shared);
    if (!search.confined)
        skip();
    return search;
}

static void make_folder(const char *path, mode_t mode)
{
    assert_int_equal(mkdir(path, mode), 0);
    assert_int_equal(chmod(path, mode), 0);
}

static void test_search_lists_what_it_tried(void **state)
{
    struct search search = search_confined(*state, "/runtime");

    assert_int_equal(search.rc, OVD_ERR_NO_DAEMON);
    assert_contains(search.error, "/runtime/ovd/ovd.sock (No such file or directory) and "
                                  "/run/ovd/ovd.sock (No such file or directory)");
}

static void test_search_reaches_the_system_socket(void **state)
{
    struct fixture *fixture = *state;

    assert_int_equal(chdir(fixture->folder), 0);
    make_folder("run", 0755);
    make_folder("run/ovd", 0755);
    close(fixture_listen("run/ovd/ovd.sock", 1));
    assert_int_equal(chmod("run/ovd/ovd.sock", 0), 0);

    struct search search = search_confined(fixture, "/runtime");
    assert_int_equal(search.rc, OVD_ERR_PERMISSION);
    assert_contains(search.error, "/run/ovd/ovd.sock (Permission denied)");
}

static void test_search_distrusts_an_open_folder_in_tmp(void **state)
{
    struct fixture *fixture = *state;

    assert_int_equal(chdir(fixture->folder), 0);
    make_folder("tmp", 0755);
    make_folder("tmp/ovd-65534", 0777);

    struct search search = search_confined(fixture, "");
    assert_int_equal(search.rc, OVD_ERR_PERMISSION);
    assert_contains(search.error, "nobody else can write");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        folder_test(test_refuses_bad_arguments),
        folder_test(test_stale_socket_is_no_daemon),
        folder_test(test_full_backlog_times_out),
        folder_test(test_search_lists_what_it_tried),
        folder_test(test_search_reaches_the_system_socket),
        folder_test(test_search_distrusts_an_open_folder_in_tmp),
        fixture_test(test_describes_the_daemon),
        fixture_test(test_takes_the_socket_from_the_environment),
        fixture_test(test_relative_path_survives_chdir),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
