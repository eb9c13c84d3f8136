/* The optional HTTP listener for /metrics and /healthz. Each connection gets one request. */
#pragma once

#include "daemon/monitor/monitor.h"

#define HTTP_REQUEST_LIMIT_BYTES 8192
#define HTTP_CONNECTION_TIMEOUT_MS 10000

struct http {
    struct monitor *monitor; /* NULL unless it has been started with an address */
    uv_tcp_t listener;
    TAILQ_HEAD(, http_connection) connections;
    unsigned connection_count;
};

/* Does nothing if the address is AF_UNSPEC. `http` must be zeroed. */
int http_start(struct http *http, struct monitor *monitor, struct sockaddr_storage address,
               struct error *err);
void http_stop(struct http *http);
