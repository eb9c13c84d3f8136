/*
 * The state of one call into the public API: its client, its deadline and its error. It lives on
 * the stack of that call, and is passed down to every function that can wait or fail.
 */
#pragma once

#include <pthread.h>

#include "base/error.h"
#include "ovd.h"

struct api_call {
    ovd_client *client;
    uint64_t began_ns, deadline_ns;
    struct error err;
};

#define api_call_fail(api, code, ...) error_set(&(api)->err, (code), __VA_ARGS__)

/* Fails if the client is NULL or the timeout is not positive. The deadline has then passed. */
int api_call_begin(struct api_call *api, ovd_client *client, int timeout_ms);

/* Returns `rc`. If that is an error, copies the message to where ovd_last_error() reads it. */
int api_call_end(struct api_call *api, int rc);

/* ERR_TIMEOUT if the deadline has passed. `awaited` completes "timed out waiting for". */
int api_call_check_deadline(struct api_call *api, const char *awaited);

/*
 * Waits on `condition`, with the client's lock released, until it is signalled or the deadline
 * comes. ERR_TIMEOUT only if the deadline had passed before the wait, so call it in a loop.
 */
int api_call_wait(struct api_call *api, pthread_cond_t *condition, const char *awaited);
