/* The optional listener for /metrics and /healthz: one request a connection, and nothing to change.
 */
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "base/error.h"

#define HTTP_REQUEST_LIMIT_BYTES 8192
#define HTTP_VISIT_TIMEOUT_MS 10000

struct daemon;

struct http {
    uv_tcp_t server; /* its data is the daemon, while it is open */
    TAILQ_HEAD(, visit) visits;
    unsigned visit_count;
};

/* Does nothing unless the options give an address. */
int http_start(struct daemon *daemon, struct error *err);
void http_stop(struct http *http);
