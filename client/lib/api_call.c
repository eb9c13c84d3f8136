#include "client/lib/api_call.h"

#include "base/clock.h"
#include "base/text.h"
#include "client/lib/client.h"

#define X(name, number, text) \
    _Static_assert((int)OVD_ERR_##name == (int)ERR_##name, "ovd.h disagrees about " #name);
ERROR_TABLE(X)
#undef X

static _Thread_local char last_error[ERROR_MESSAGE_BYTES];

const char *ovd_strerror(int code)
{
    return error_name(code);
}

const char *ovd_last_error(void)
{
    return last_error;
}

int task_begin(struct task *task, ovd_client *client, int timeout_ms)
{
    task->client = client;
    task->deadline_ns = 0;
    if (!client)
        return task_fail(task, ERR_INVALID, "the client is NULL");
    if (timeout_ms <= 0)
        return task_fail(task, ERR_INVALID, "timeout_ms is %d: expected 1 or more", timeout_ms);
    task->began_ns = clock_now_ns();
    task->deadline_ns = task->began_ns + (uint64_t)timeout_ms * NS_PER_MS;
    return 0;
}

int task_end(struct task *task, int rc)
{
    if (!rc)
        return 0;
    /* Not text_sanitize: it takes libc's locale lock, which a forked child may find held. */
    text_copy(last_error, sizeof last_error, task->err.message);
    for (char *at = last_error; *at; at++)
        if ((unsigned char)*at < ' ' && *at != '\n')
            *at = '?';
    return rc;
}

int task_check_deadline(struct task *task, const char *awaited)
{
    if (clock_now_ns() < task->deadline_ns)
        return 0;
    return task_fail(task, ERR_TIMEOUT, "timed out waiting for %s", awaited);
}

int task_wait(struct task *task, pthread_cond_t *condition, const char *awaited)
{
    struct timespec until = {.tv_sec = (time_t)(task->deadline_ns / (1000 * NS_PER_MS)),
                             .tv_nsec = (long)(task->deadline_ns % (1000 * NS_PER_MS))};
    int rc = task_check_deadline(task, awaited);

    if (!rc)
        pthread_cond_clockwait(condition, &task->client->lock, CLOCK_MONOTONIC, &until);
    return rc;
}
