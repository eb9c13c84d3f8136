/* A private daemon for each test, and a check that the test leaves no descriptor open. */
#pragma once

#include <limits.h>
#include <ovd.h>
#include <stdbool.h>
#include <sys/types.h>

#include "base/clock.h"
#include "ovd.pb-c.h"
#include "tests/unit/unit.h"

/*
 * Timeouts. The first is for calls that should succeed, however busy the machine is, and the second
 * for calls that should time out.
 */
#define PATIENT_MS 60000
#define BRIEF_MS 200

struct fixture {
    char folder[32];
    char socket[64];
    pid_t daemon;
    ovd_client *client;
    int descriptors; /* open before the test; -1 turns the check off */
};

/* cmocka setups. The first makes only the folder; the others start a daemon and connect too. */
int fixture_setup_folder(void **state);
int fixture_setup(void **state);
/* This daemon serves f32 with an override that, after job_make_spin, writes until it is killed. */
int fixture_setup_spinning(void **state);
int fixture_teardown(void **state);

#define fixture_test(test) cmocka_unit_test_setup_teardown(test, fixture_setup, fixture_teardown)
#define spinning_test(test) \
    cmocka_unit_test_setup_teardown(test, fixture_setup_spinning, fixture_teardown)
#define folder_test(test) \
    cmocka_unit_test_setup_teardown(test, fixture_setup_folder, fixture_teardown)

/* $OVD_TEST_BACKEND, else "host", on which the daemon has two devices. */
const char *fixture_backend(void);
void fixture_need_host(void);

/* Each returns once it has taken effect. fixture_kill waits for the executors to die too. */
void fixture_start(struct fixture *fixture);
void fixture_freeze(struct fixture *fixture);
void fixture_thaw(struct fixture *fixture);
void fixture_kill(struct fixture *fixture);
void fixture_kill_executor(struct fixture *fixture);

/* Stops the daemon in good order and starts another. The test may have other children. */
void fixture_restart(struct fixture *fixture);

#define FIXTURE_REQUEST(BODY, field, message)                            \
    (&(Ovd__Request){PROTOBUF_C_MESSAGE_INIT(&ovd__request__descriptor), \
                     .body_case = OVD__REQUEST__BODY_##BODY, .field = (message)})

/* These use a connection of their own, so they do not make the library read or reconnect. */
/* the caller frees it */
Ovd__Reply *fixture_ask(const struct fixture *fixture, Ovd__Request *request);
unsigned fixture_buffer_count(const struct fixture *fixture);
bool fixture_is_busy(const struct fixture *fixture);

/*
 * Counts libovd's descriptors. With `code`, those of loaded code, which outlast a client. Otherwise
 * all the others.
 */
int fixture_count_descriptors(bool code);

/* A listening socket that nobody accepts from. */
int fixture_listen(const char *path, int backlog);

/* Sleeps a moment between two looks at a condition, or fails the test past the deadline. */
void fixture_pause(uint64_t deadline_ns, const char *condition);

#define eventually(condition)                                           \
    for (uint64_t limit_ns = clock_after_ms(PATIENT_MS); !(condition);) \
    fixture_pause(limit_ns, #condition)

void fixture_check(int rc, int code, const char *words, const char *file, int line);

#define assert_ok(call) fixture_check((call), 0, "", __FILE__, __LINE__)
#define assert_fails(call, code, words) fixture_check((call), (code), (words), __FILE__, __LINE__)

/* Asserts that a call with a timeout of BRIEF_MS fails with this error, and not long after that. */
#define assert_fails_in_time(call, code, words)             \
    do {                                                    \
        uint64_t late_ns = clock_after_ms(BRIEF_MS + 2000); \
        assert_fails(call, code, words);                    \
        assert_true(clock_now_ns() < late_ns);              \
    } while (0)
