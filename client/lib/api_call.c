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

int api_call_begin(struct api_call *api, ovd_client *client, int timeout_ms)
{
    api->client = client;
    api->deadline_ns = 0;
    if (!client)
        return api_call_fail(api, ERR_INVALID, "the client is NULL");
    if (timeout_ms <= 0)
        return api_call_fail(api, ERR_INVALID, "timeout_ms is %d: expected 1 or more", timeout_ms);
    api->began_ns = clock_now_ns();
    api->deadline_ns = api->began_ns + (uint64_t)timeout_ms * NS_PER_MS;
    return 0;
}

int api_call_end(struct api_call *api, int rc)
{
    if (!rc)
        return 0;
    /* Not text_sanitize: it takes libc's locale lock, which a forked child may find held. */
    text_copy(last_error, sizeof last_error, api->err.message);
    for (char *at = last_error; *at; at++)
        if ((unsigned char)*at < ' ' && *at != '\n')
            *at = '?';
    return rc;
}

int api_call_check_deadline(struct api_call *api, const char *awaited)
{
    if (clock_now_ns() < api->deadline_ns)
        return 0;
    return api_call_fail(api, ERR_TIMEOUT, "timed out waiting for %s", awaited);
}

int api_call_wait(struct api_call *api, pthread_cond_t *condition, const char *awaited)
{
    struct timespec until = {.tv_sec = (time_t)(api->deadline_ns / (1000 * NS_PER_MS)),
                             .tv_nsec = (long)(api->deadline_ns % (1000 * NS_PER_MS))};
    int rc = api_call_check_deadline(api, awaited);

    if (!rc)
        pthread_cond_clockwait(condition, &api->client->lock, CLOCK_MONOTONIC, &until);
    return rc;
}
