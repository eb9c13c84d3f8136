#include "tests/client/fixture.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "proto/frame.h"
#include "proto/generation.h"
#include "proto/socket_path.h"

#define SPIN_LAUNCH_TIMEOUT "3s"

const char *fixture_backend(void)
{
    const char *backend = getenv("OVD_TEST_BACKEND");

    return backend && *backend ? backend : "host";
}

static bool on_host(void)
{
    return strcmp(fixture_backend(), "host") == 0;
}

void fixture_need_host(void)
{
    if (!on_host())
        skip();
}

void fixture_check(int rc, int code, const char *words, const char *file, int line)
{
    if (rc == code && strstr(ovd_last_error(), words))
        return;
    print_error("expected %s \"%s\", got %s \"%s\"\n", ovd_strerror(code), words, ovd_strerror(rc),
                rc ? ovd_last_error() : "");
    _fail(file, line);
}

void fixture_pause(uint64_t deadline_ns, const char *condition)
{
    if (clock_now_ns() > deadline_ns)
        fail_msg("never came true: %s", condition);
    usleep(2000);
}

int fixture_listen(const char *path, int backlog)
{
    struct sockaddr_un address;
    struct error err;
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

    assert_int_equal(socket_path_address(path, &address, &err), 0);
    assert_int_equal(bind(listener, (struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(listen(listener, backlog), 0);
    return listener;
}

/* ---- Asking the daemon ---- */

static Ovd__Reply *ask(int socket, Ovd__Request *request)
{
    uint64_t deadline_ns = clock_after_ms(PATIENT_MS);
    struct frame_reader reader;
    ProtobufCMessage *reply;
    struct error err;
    int fd;

    request->id++;
    frame_reader_init(&reader, &ovd__reply__descriptor, FRAME_REPLY_LIMIT_BYTES);
    assert_int_equal(frame_send(socket, &request->base, -1, deadline_ns, &err), 0);
    assert_int_equal(frame_receive(&reader, socket, deadline_ns, &reply, &fd, &err), 0);
    return (Ovd__Reply *)reply;
}

/* Returns a connected socket, or -1 if nothing listens. */
static int connect_to_daemon(const struct fixture *fixture)
{
    struct sockaddr_un address;
    struct error err;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

    assert_int_equal(socket_path_address(fixture->socket, &address, &err), 0);
    if (!connect(fd, (struct sockaddr *)&address, sizeof address))
        return fd;
    close(fd);
    return -1;
}

Ovd__Reply *fixture_ask(const struct fixture *fixture, Ovd__Request *request)
{
    Ovd__Request greeting = OVD__REQUEST__INIT;
    Ovd__Hello hello = OVD__HELLO__INIT;
    int socket = connect_to_daemon(fixture);

    hello.version = WIRE_VERSION;
    greeting.body_case = OVD__REQUEST__BODY_HELLO;
    greeting.hello = &hello;
    frame_free(ask(socket, &greeting));

    Ovd__Reply *reply = ask(socket, request);
    close(socket);
    if (reply->body_case == OVD__REPLY__BODY_ERROR)
        fail_msg("the daemon refused: %s", reply->error->message);
    return reply;
}

static Ovd__Reply *ask_status(const struct fixture *fixture)
{
    Ovd__Empty empty = OVD__EMPTY__INIT;

    return fixture_ask(fixture, FIXTURE_REQUEST(STATUS, status, &empty));
}

unsigned fixture_buffer_count(const struct fixture *fixture)
{
    Ovd__Reply *reply = ask_status(fixture);
    unsigned count = reply->status->buffers;

    frame_free(reply);
    return count;
}

bool fixture_is_busy(const struct fixture *fixture)
{
    Ovd__Reply *reply = ask_status(fixture);
    bool busy = false;

    for (size_t i = 0; i < reply->status->n_executors; i++)
        busy |= strcmp(reply->status->executors[i]->state, "busy") == 0;
    frame_free(reply);
    return busy;
}

/* ---- The daemon's process ---- */

static bool is_listening(const struct fixture *fixture)
{
    int socket = connect_to_daemon(fixture);

    if (waitpid(fixture->daemon, NULL, WNOHANG))
        fail_msg("the daemon did not start");
    return socket >= 0 && !close(socket);
}

void fixture_start(struct fixture *fixture)
{
    char *program = file_beside_program("../bin/ovd");
    char *overrides = file_beside_program("client_overrides");

    fixture->daemon = fork();
    if (fixture->daemon == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (!chdir(fixture->folder))
            execl(program, "ovd", "--socket", fixture->socket, "--state", "state", "--policy",
                  "policy.yaml", "--overrides", overrides, "--backend", fixture_backend(),
                  "--devices", on_host() ? "0,1" : "0", NULL);
        _exit(127);
    }
    free(program);
    free(overrides);
    assert_true(fixture->daemon > 0);
    eventually(is_listening(fixture));
}

void fixture_freeze(struct fixture *fixture)
{
    assert_int_equal(kill(fixture->daemon, SIGSTOP), 0);
    assert_int_equal(waitpid(fixture->daemon, NULL, WUNTRACED), fixture->daemon);
}

void fixture_thaw(struct fixture *fixture)
{
    assert_int_equal(kill(fixture->daemon, SIGCONT), 0);
}

/* This process is a subreaper, so the dead daemon's children become its own. */
static bool all_reaped(void)
{
    pid_t pid;

    while ((pid = waitpid(-1, NULL, WNOHANG)) > 0)
        continue;
    return pid < 0;
}

void fixture_kill(struct fixture *fixture)
{
    assert_int_equal(kill(fixture->daemon, SIGKILL), 0);
    fixture->daemon = 0;
    eventually(all_reaped());
}

void fixture_restart(struct fixture *fixture)
{
    assert_int_equal(kill(fixture->daemon, SIGTERM), 0);
    assert_int_equal(waitpid(fixture->daemon, NULL, 0), fixture->daemon);
    fixture_start(fixture);
}

void fixture_kill_executor(struct fixture *fixture)
{
    Ovd__Reply *reply = ask_status(fixture);

    assert_int_equal(reply->status->n_executors, 1);
    pid_t pid = (pid_t)reply->status->executors[0]->pid;
    frame_free(reply);
    assert_true(pid > 0);
    assert_int_equal(kill(pid, SIGKILL), 0);
    eventually(kill(pid, 0) != 0);
}

/* ---- Setup and teardown ---- */

static bool is_code(int fd)
{
    int seals = fcntl(fd, F_GET_SEALS);

    return seals > 0 && seals & F_SEAL_WRITE;
}

/* Sockets, memfds and two of the daemon's files, which are all that the library opens. */
static bool is_of_library(const char *target)
{
    return strncmp(target, "socket:", 7) == 0 || strncmp(target, "/memfd:", 7) == 0 ||
           strstr(target, GENERATION_SUFFIX) || strstr(target, ".faults");
}

int fixture_count_descriptors(bool code)
{
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;

    assert_non_null(folder);
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        char target[PATH_MAX] = "";

        if (readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) > 0)
            count += is_of_library(target) && is_code(atoi(entry->d_name)) == code;
    }
    if (folder)
        closedir(folder);
    return count;
}

int fixture_setup_folder(void **state)
{
    static struct fixture fixture;

    fixture = (struct fixture){.folder = "/tmp/ovd-test-XXXXXX",
                               .descriptors = fixture_count_descriptors(false)};
    *state = &fixture;
    assert_int_equal(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
    assert_non_null(mkdtemp(fixture.folder));
    snprintf(fixture.socket, sizeof fixture.socket, "%s/ovd/ovd.sock", fixture.folder);

    char folder[PATH_MAX];
    struct error err;
    snprintf(folder, sizeof folder, "%s/ovd", fixture.folder);
    return file_make_folders(folder, 0700, &err);
}

static int setup_daemon(void **state, const char *override, const char *launch_timeout)
{
    char path[PATH_MAX], policy[256];
    struct error err;

    assert_int_equal(fixture_setup_folder(state), 0);
    struct fixture *fixture = *state;
    snprintf(path, sizeof path, "%s/policy.yaml", fixture->folder);
    snprintf(policy, sizeof policy,
             "version: 1\n"
             "rules:\n"
             "  - {name: banned, match: {n: 24}, use: reference}\n"
             "defaults: {use: [%s.%s], launch_timeout: %s, allow_slower: yes, audit: 0%%}\n",
             override, fixture_backend(), launch_timeout);
    assert_int_equal(file_replace(path, policy, strlen(policy), &err), 0);
    fixture_start(fixture);
    assert_ok(ovd_connect(fixture->socket, PATIENT_MS, &fixture->client));
    return 0;
}

int fixture_setup(void **state)
{
    return setup_daemon(state, "rms_norm", "30s");
}

int fixture_setup_spinning(void **state)
{
    return setup_daemon(state, "spin", SPIN_LAUNCH_TIMEOUT);
}

int fixture_teardown(void **state)
{
    struct fixture *fixture = *state;

    ovd_close(fixture->client);
    if (fixture->daemon)
        fixture_kill(fixture);
    file_remove_tree(fixture->folder);
    if (fixture->descriptors >= 0)
        assert_int_equal(fixture_count_descriptors(false), fixture->descriptors);
    return 0;
}
