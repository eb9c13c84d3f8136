/* One call of the public interface: its client, its deadline and what went wrong. */
#pragma once

#include <pthread.h>

#include "base/error.h"
#include "ovd.h"

struct task {
    ovd_client *client;
    uint64_t began_ns, deadline_ns;
    struct error err;
};

#define task_fail(task, code, ...) error_set(&(task)->err, (code), __VA_ARGS__)

/* Refuses a NULL client or a timeout that is not positive, and leaves the deadline passed. */
int task_begin(struct task *task, ovd_client *client, int timeout_ms);

/* Returns `rc`. If that is an error, ovd_last_error() gets the task's message. */
int task_end(struct task *task, int rc);

/* ERR_TIMEOUT, saying what the task was waiting for, if its deadline has passed. */
int task_check_deadline(struct task *task, const char *awaited);

/* Sleeps on `condition` with the client's lock released, or fails as task_check_deadline does. */
int task_wait(struct task *task, pthread_cond_t *condition, const char *awaited);
