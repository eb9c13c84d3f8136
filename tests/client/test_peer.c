/* Replies that the real daemon cannot be made to give on cue. The test plays the daemon. */
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/text.h"
#include "proto/frame.h"
#include "tests/client/job.h"

#define BUFFER_ID 41

static int listener;

/* ---- The daemon's side ---- */

/* NULL at end-of-file. */
static Ovd__Request *receive(int socket)
{
    struct frame_reader reader;
    ProtobufCMessage *message;
    struct error err;
    int fd;

    frame_reader_init(&reader, &ovd__request__descriptor, FRAME_REQUEST_LIMIT_BYTES);
    int rc = frame_receive(&reader, socket, clock_after_ms(PATIENT_MS), &message, &fd, &err);
    assert_true(rc == 0 || rc == ERR_DISCONNECTED);
    if (fd >= 0)
        close(fd);
    return (Ovd__Request *)message;
}

/* Returns the request's id. */
static uint64_t expect(int socket, Ovd__Request__BodyCase kind)
{
    Ovd__Request *request = receive(socket);

    assert_non_null(request);
    assert_int_equal(request->body_case, kind);
    uint64_t id = request->id;
    frame_free(request);
    return id;
}

static void answer(int socket, uint64_t id, Ovd__Reply__BodyCase kind, void *body, int fd)
{
    Ovd__Reply reply = OVD__REPLY__INIT;
    struct error err;

    reply.id = id;
    reply.body_case = kind;
    reply.done = body; /* every body is a pointer in the same union */
    assert_int_equal(frame_send(socket, &reply.base, fd, clock_after_ms(PATIENT_MS), &err), 0);
}

static void answer_error(int socket, uint64_t id, int code, char *message)
{
    Ovd__Error error = OVD__ERROR__INIT;

    error.code = code;
    error.message = message;
    answer(socket, id, OVD__REPLY__BODY_ERROR, &error, -1);
}

static void answer_run(int socket, uint64_t id, char *served_by)
{
    Ovd__Outcome outcome = OVD__OUTCOME__INIT;

    outcome.served_by = served_by;
    answer(socket, id, OVD__REPLY__BODY_OUTCOME, &outcome, -1);
}

static int welcome(uint32_t version)
{
    Ovd__Welcome body = OVD__WELCOME__INIT;
    int socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC);

    body.version = version;
    answer(socket, expect(socket, OVD__REQUEST__BODY_HELLO), OVD__REPLY__BODY_WELCOME, &body, -1);
    return socket;
}

/* ---- The client's side, on a thread ---- */

static void *connect_client(void *context)
{
    struct fixture *fixture = context;
    static char error[1024];

    ovd_connect(fixture->socket, PATIENT_MS, &fixture->client);
    text_copy(error, sizeof error, ovd_last_error());
    return error;
}

static pthread_t start_connecting(struct fixture *fixture)
{
    pthread_t thread;

    listener = fixture_listen(fixture->socket, 4);
    assert_int_equal(pthread_create(&thread, NULL, connect_client, fixture), 0);
    return thread;
}

static void assert_turned_away(struct fixture *fixture, pthread_t thread, const char *words)
{
    void *error;

    pthread_join(thread, &error);
    assert_null(fixture->client);
    assert_contains((char *)error, words);
    close(listener);
}

static int open_session(struct fixture *fixture)
{
    pthread_t thread = start_connecting(fixture);
    int socket = welcome(WIRE_VERSION);

    pthread_join(thread, NULL);
    assert_non_null(fixture->client);
    return socket;
}

/* Starts a run with no tensors, which the fake daemon does not need. Returns its id. */
static uint64_t start_run(struct fixture *fixture, struct job *job, int socket, int timeout_ms)
{
    *job = (struct job){.client = fixture->client,
                        .request = {.size = sizeof job->request, .op = "op"},
                        .result = {.size = sizeof job->result}};
    job_start(job, timeout_ms);
    return socket < 0 ? 0 : expect(socket, OVD__REQUEST__BODY_RUN);
}

static void close_session(int socket)
{
    close(socket);
    close(listener);
}

/* ---- Tests ---- */

static void test_unknown_version(void **state)
{
    pthread_t thread = start_connecting(*state);

    close(welcome(WIRE_VERSION + 1));
    assert_turned_away(*state, thread, "protocol version 2");
}

static void test_turned_away_before_hello(void **state)
{
    pthread_t thread = start_connecting(*state);
    int socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC);

    answer_error(socket, 0, OVD__ERROR_CODE__ERROR_LIMIT, "too many clients");
    close(socket);
    assert_turned_away(*state, thread, "too many clients");
}

static void test_replies_out_of_order(void **state)
{
    int socket = open_session(*state);
    struct job first, second;
    uint64_t first_id = start_run(*state, &first, socket, PATIENT_MS);

    answer_run(socket, start_run(*state, &second, socket, PATIENT_MS), "second");
    assert_int_equal(job_join(&second), 0);
    assert_false(first.done);
    answer_run(socket, first_id, "first");
    assert_int_equal(job_join(&first), 0);
    assert_string_equal(first.result.served_by, "first");
    assert_string_equal(second.result.served_by, "second");
    close_session(socket);
}

static void test_strange_replies_are_errors(void **state)
{
    int socket = open_session(*state);
    Ovd__Empty empty = OVD__EMPTY__INIT;
    struct job job;

    answer(socket, start_run(*state, &job, socket, PATIENT_MS), OVD__REPLY__BODY_DONE, &empty, -1);
    assert_int_equal(job_join(&job), OVD_ERR_PROTOCOL);
    answer_error(socket, start_run(*state, &job, socket, PATIENT_MS), 0, "no code");
    assert_int_equal(job_join(&job), OVD_ERR_SYSTEM);
    answer_error(socket, start_run(*state, &job, socket, PATIENT_MS), 99, "a newer code");
    assert_int_equal(job_join(&job), OVD_ERR_SYSTEM);
    assert_string_equal(job.error, "a newer code");
    close_session(socket);
}

/* A pipe stands in for the executor's pidfd: it becomes readable when the test writes to it. */
static int start_watched_run(struct fixture *fixture, struct job *job, int socket, int timeout_ms)
{
    Ovd__Watch watch = OVD__WATCH__INIT;
    int executor[2];

    assert_int_equal(pipe(executor), 0);
    watch.device = 1;
    start_run(fixture, job, socket, timeout_ms);
    answer(socket, 0, OVD__REPLY__BODY_WATCH, &watch, executor[0]);
    close(executor[0]);
    return executor[1];
}

static void test_killed_daemons_run_is_settled_by_its_executors_exit(void **state)
{
    struct fixture *fixture = *state;
    int socket = open_session(fixture);
    struct job job;
    int executor = start_watched_run(fixture, &job, socket, 5 * BRIEF_MS);

    close_session(socket);
    assert_int_equal(job_join(&job), OVD_ERR_UNSETTLED);
    assert_fails(ovd_settle(fixture->client, BRIEF_MS), OVD_ERR_UNSETTLED, "may still write");
    assert_int_equal(write(executor, "", 1), 1);
    assert_ok(ovd_settle(fixture->client, PATIENT_MS));
    close(executor);
}

static void test_goodbye_settles_a_run_whose_executor_lives_on(void **state)
{
    Ovd__Empty goodbye = OVD__EMPTY__INIT;
    int socket = open_session(*state);
    struct job job;
    int executor = start_watched_run(*state, &job, socket, PATIENT_MS);

    answer(socket, 0, OVD__REPLY__BODY_GOODBYE, &goodbye, -1);
    close_session(socket);
    assert_int_equal(job_join(&job), OVD_ERR_DISCONNECTED);
    close(executor);
}

static void test_late_buffer_is_released(void **state)
{
    struct fixture *fixture = *state;
    int socket = open_session(fixture), fd = memfd_create("late", MFD_CLOEXEC);
    Ovd__Buffer late = OVD__BUFFER__INIT;
    ovd_buffer *buffer;
    struct job job;

    assert_fails(ovd_buffer_create_device(fixture->client, NULL, 1, BRIEF_MS, &buffer),
                 OVD_ERR_TIMEOUT, "reply");
    late.id = BUFFER_ID;
    answer(socket, expect(socket, OVD__REQUEST__BODY_ADD_BUFFER), OVD__REPLY__BODY_BUFFER, &late,
           fd);
    close(fd);
    answer_run(socket, start_run(fixture, &job, socket, PATIENT_MS), "reference");
    assert_int_equal(job_join(&job), 0);

    Ovd__Request *request = receive(socket);
    assert_int_equal(request->body_case, OVD__REQUEST__BODY_RELEASE_BUFFER);
    assert_int_equal(request->release_buffer->id, BUFFER_ID);
    assert_int_equal(request->deadline_ns, 0);
    frame_free(request);
    close_session(socket);
}

/* The client hangs up its half, goes on with a new connection, and waits for the old one's end. */
static void assert_settled_only_by_eof(struct fixture *fixture, int socket)
{
    struct job job;

    assert_fails_in_time(ovd_settle(fixture->client, BRIEF_MS), OVD_ERR_UNSETTLED, "may still");
    assert_null(receive(socket));

    start_run(fixture, &job, -1, PATIENT_MS);
    int second = welcome(WIRE_VERSION);
    answer_run(second, expect(second, OVD__REQUEST__BODY_RUN), "reference");
    assert_int_equal(job_join(&job), 0);

    assert_fails_in_time(ovd_settle(fixture->client, BRIEF_MS), OVD_ERR_UNSETTLED, "may still");
    close(socket);
    assert_ok(ovd_settle(fixture->client, PATIENT_MS));
    close_session(second);
}

static void test_executor_that_would_not_die(void **state)
{
    int socket = open_session(*state);
    struct job job, bystander;
    uint64_t bystander_id = start_run(*state, &bystander, socket, PATIENT_MS);

    answer_error(socket, start_run(*state, &job, socket, PATIENT_MS),
                 OVD__ERROR_CODE__ERROR_UNSETTLED, "stuck");
    assert_int_equal(job_join(&job), OVD_ERR_UNSETTLED);
    answer_run(socket, bystander_id, "reference");
    assert_int_equal(job_join(&bystander), 0);
    assert_settled_only_by_eof(*state, socket);
}

static void test_late_report_of_an_executor_that_would_not_die(void **state)
{
    int socket = open_session(*state);
    struct job job;
    uint64_t id = start_run(*state, &job, socket, BRIEF_MS);

    assert_int_equal(job_join(&job), OVD_ERR_UNSETTLED);
    answer_error(socket, id, OVD__ERROR_CODE__ERROR_UNSETTLED, "stuck");
    assert_settled_only_by_eof(*state, socket);
}

static void test_garbled_stream_settles_nothing(void **state)
{
    int socket = open_session(*state);
    struct job job;
    uint64_t id = start_run(*state, &job, socket, BRIEF_MS);

    assert_int_equal(write(socket, "\xff\xff\xff\xff", 4), 4);
    answer_run(socket, id, "reference");
    assert_int_equal(job_join(&job), OVD_ERR_UNSETTLED);
    assert_settled_only_by_eof(*state, socket);
}

static void test_failed_send_settles_nothing(void **state)
{
    struct fixture *fixture = *state;
    int socket = open_session(fixture);
    struct job job;

    start_run(fixture, &job, socket, BRIEF_MS);
    assert_int_equal(job_join(&job), OVD_ERR_UNSETTLED);
    assert_int_equal(shutdown(socket, SHUT_RD), 0);
    assert_settled_only_by_eof(fixture, socket);
}

static void test_error_before_end_of_file_is_reported(void **state)
{
    int socket = open_session(*state);
    struct job job;

    start_run(*state, &job, socket, PATIENT_MS);
    answer_error(socket, 0, OVD__ERROR_CODE__ERROR_PROTOCOL, "a stray descriptor");
    close_session(socket);
    assert_int_equal(job_join(&job), OVD_ERR_PROTOCOL);
    assert_contains(job.error, "a stray descriptor");
}

struct dispatching {
    ovd_client *client;
    struct ovd_call_result result;
    int rc;
};

static void *dispatch_once(void *context)
{
    struct dispatching *dispatching = context;
    const struct ovd_call call = {.size = sizeof call, .op = "op", .gpu = OVD_HOST};

    dispatching->rc = ovd_dispatch(dispatching->client, &call, PATIENT_MS, &dispatching->result);
    return NULL;
}

/* Release 0.1.0 enrols a client, but does not know the request for the generation page. */
static void test_daemon_without_a_generation_page_gives_no_lease(void **state)
{
    struct fixture *fixture = *state;
    int socket = open_session(fixture), file = memfd_create("generation", MFD_CLOEXEC);
    struct dispatching dispatching = {fixture->client, {.size = sizeof dispatching.result}};
    Ovd__Empty enrolled = OVD__EMPTY__INIT;
    pthread_t thread;

    assert_int_equal(pthread_create(&thread, NULL, dispatch_once, &dispatching), 0);
    answer(socket, expect(socket, OVD__REQUEST__BODY_ENROL), OVD__REPLY__BODY_ENROLLED, &enrolled,
           file);
    close(file);
    answer_error(socket, expect(socket, OVD__REQUEST__BODY_OPEN_GENERATION_PAGE),
                 OVD__ERROR_CODE__ERROR_UNSUPPORTED, "this daemon does not know that request");
    assert_null(receive(socket));
    pthread_join(thread, NULL);
    assert_int_equal(dispatching.rc, 0);
    assert_int_equal(dispatching.result.route, OVD_DECLINED);
    assert_string_equal(dispatching.result.reason, "no_daemon");
    assert_contains(dispatching.result.detail, "too old");
    close_session(socket);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        folder_test(test_unknown_version),
        folder_test(test_turned_away_before_hello),
        folder_test(test_replies_out_of_order),
        folder_test(test_strange_replies_are_errors),
        folder_test(test_killed_daemons_run_is_settled_by_its_executors_exit),
        folder_test(test_goodbye_settles_a_run_whose_executor_lives_on),
        folder_test(test_late_buffer_is_released),
        folder_test(test_executor_that_would_not_die),
        folder_test(test_late_report_of_an_executor_that_would_not_die),
        folder_test(test_garbled_stream_settles_nothing),
        folder_test(test_failed_send_settles_nothing),
        folder_test(test_error_before_end_of_file_is_reported),
        folder_test(test_daemon_without_a_generation_page_gives_no_lease),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
