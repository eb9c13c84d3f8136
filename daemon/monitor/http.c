#include "daemon/monitor/http.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/log.h"
#include "base/text.h"
#include "daemon/children/descriptors.h"
#include "daemon/monitor/health.h"
#include "daemon/monitor/ledger_counts.h"
#include "daemon/monitor/metrics.h"

struct http_connection {
    uv_tcp_t socket;
    TAILQ_ENTRY(http_connection) link;
    struct http *http;
    uv_timer_t deadline;
    uv_idle_t ledger_reader;
    int open_handles;
    uint64_t cursor;
    uv_write_t write;
    char request[HTTP_REQUEST_LIMIT_BYTES + 1], *response;
    size_t received_bytes;
    bool has_asked;
};

static void on_closed(uv_handle_t *handle)
{
    struct http_connection *connection = handle->data;

    if (--connection->open_handles)
        return;
    free(connection->response);
    free(connection);
}

static void end_connection(struct http_connection *connection)
{
    if (uv_is_closing((uv_handle_t *)&connection->socket))
        return;
    TAILQ_REMOVE(&connection->http->connections, connection, link);
    connection->http->connection_count--;
    uv_close((uv_handle_t *)&connection->socket, on_closed);
    uv_close((uv_handle_t *)&connection->deadline, on_closed);
    uv_close((uv_handle_t *)&connection->ledger_reader, on_closed);
}

static void on_written(uv_write_t *write, int status)
{
    (void)status;
    end_connection(write->handle->data);
}

static bool is_method(const struct http_connection *connection, const char *method)
{
    return strncmp(connection->request, method, strlen(method)) == 0;
}

static void respond(struct http_connection *connection, const char *status, const char *body)
{
    connection->response =
        alloc_format("HTTP/1.1 %s\r\n"
                     "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                     "Content-Length: %zu\r\nAllow: GET, HEAD\r\n"
                     "Connection: close\r\n\r\n%s",
                     status, strlen(body), is_method(connection, "HEAD ") ? "" : body);

    uv_buf_t whole = uv_buf_init(connection->response, (unsigned)strlen(connection->response));
    if (uv_write(&connection->write, (uv_stream_t *)&connection->socket, &whole, 1, on_written))
        end_connection(connection);
}

static void read_ledgers(uv_idle_t *ledger_reader)
{
    struct http_connection *connection = ledger_reader->data;

    if (!ledger_counts_step(connection->http->monitor, &connection->cursor))
        return;
    uv_idle_stop(ledger_reader);

    char *text = metrics_text(connection->http->monitor);
    respond(connection, "200 OK", text);
    free(text);
}

static void report_health(struct http_connection *connection)
{
    const struct machine *machine = &connection->http->monitor->dispatcher->machine;
    char body[4096] = "", problem[FAILURE_DETAIL_BYTES];

    for (int i = 0; i < machine->device_count; i++) {
        if (*health_of_device(connection->http->monitor, i, problem))
            text_append(body, sizeof body, "%s: %s\n", machine->devices[i].name, problem);
    }
    respond(connection, *body ? "503 Service Unavailable" : "200 OK", *body ? body : "ok\n");
}

static bool is_path(const struct http_connection *connection, const char *path)
{
    const char *target = strchr(connection->request, ' ') + 1;

    return strcspn(target, " ?") == strlen(path) && strncmp(target, path, strlen(path)) == 0;
}

static void route(struct http_connection *connection)
{
    if (!is_method(connection, "GET ") && !is_method(connection, "HEAD "))
        respond(connection, "405 Method Not Allowed", "expected GET or HEAD\n");
    else if (is_path(connection, "/metrics"))
        uv_idle_start(&connection->ledger_reader, read_ledgers);
    else if (is_path(connection, "/healthz"))
        report_health(connection);
    else
        respond(connection, "404 Not Found", "expected /metrics or /healthz\n");
}

static void on_alloc(uv_handle_t *socket, size_t wanted, uv_buf_t *room)
{
    struct http_connection *connection = socket->data;

    (void)wanted;
    *room = uv_buf_init(connection->request + connection->received_bytes,
                        (unsigned)(HTTP_REQUEST_LIMIT_BYTES - connection->received_bytes));
}

static void on_read(uv_stream_t *socket, ssize_t size, const uv_buf_t *room)
{
    struct http_connection *connection = socket->data;

    (void)room;
    if (size < 0) {
        end_connection(connection);
        return;
    }
    connection->received_bytes += (size_t)size;

    bool whole = strstr(connection->request, "\n\r\n") || strstr(connection->request, "\n\n");
    if (!whole && connection->received_bytes < HTTP_REQUEST_LIMIT_BYTES)
        return;
    uv_read_stop(socket);
    connection->has_asked = true;
    if (whole)
        route(connection);
    else
        respond(connection, "431 Request Header Fields Too Large", "the limit is 8 KiB\n");
}

static void on_deadline(uv_timer_t *deadline)
{
    end_connection(deadline->data);
}

/* The oldest that has sent no whole request, or else the oldest. */
static struct http_connection *choose_evicted(const struct http *http)
{
    struct http_connection *connection;

    TAILQ_FOREACH (connection, &http->connections, link) {
        if (!connection->has_asked)
            return connection;
    }
    return TAILQ_FIRST(&http->connections);
}

static void on_connection(uv_stream_t *listener, int status)
{
    struct http *http = listener->data;

    if (status < 0)
        return;
    while (http->connection_count >= descriptors_shares().http)
        end_connection(choose_evicted(http));

    struct http_connection *connection = alloc_zeroed(1, sizeof *connection);
    connection->http = http;
    connection->open_handles = 3;
    uv_tcp_init(listener->loop, &connection->socket);
    uv_timer_init(listener->loop, &connection->deadline);
    uv_idle_init(listener->loop, &connection->ledger_reader);
    connection->socket.data = connection->deadline.data = connection->ledger_reader.data =
        connection;
    TAILQ_INSERT_TAIL(&http->connections, connection, link);
    http->connection_count++;
    uv_timer_start(&connection->deadline, on_deadline, HTTP_CONNECTION_TIMEOUT_MS, 0);
    if (uv_accept(listener, (uv_stream_t *)&connection->socket) ||
        uv_read_start((uv_stream_t *)&connection->socket, on_alloc, on_read))
        end_connection(connection);
}

static char *format_address(const struct sockaddr_storage *address, char *out, size_t size)
{
    char host[INET6_ADDRSTRLEN] = "";

    uv_ip_name((const struct sockaddr *)address, host, sizeof host);
    /* The port is at the same place in both families. */
    snprintf(out, size, address->ss_family == AF_INET6 ? "[%s]:%u" : "%s:%u", host,
             ntohs(((const struct sockaddr_in *)address)->sin_port));
    return out;
}

int http_start(struct http *http, struct monitor *monitor, struct sockaddr_storage address,
               struct error *err)
{
    uv_tcp_t *listener = &http->listener;
    char text[INET6_ADDRSTRLEN + 8];

    if (address.ss_family == AF_UNSPEC)
        return 0;
    TAILQ_INIT(&http->connections);
    uv_tcp_init(monitor->dispatcher->loop, listener);
    listener->data = http;
    http->monitor = monitor;

    int rc = uv_tcp_bind(listener, (struct sockaddr *)&address, 0);
    if (!rc)
        rc = uv_listen((uv_stream_t *)listener, SOMAXCONN, on_connection);
    if (!rc)
        rc = uv_tcp_getsockname(listener, (struct sockaddr *)&address, &(int){sizeof address});
    format_address(&address, text, sizeof text);
    if (rc)
        return error_set(err, ERR_SYSTEM, "--http: cannot listen on %s: %s", text, uv_strerror(rc));
    log_info("metrics are at http://%s/metrics", text);
    return 0;
}

void http_stop(struct http *http)
{
    if (!http->monitor)
        return;
    while (http->connection_count)
        end_connection(TAILQ_FIRST(&http->connections));
    uv_close((uv_handle_t *)&http->listener, NULL);
}
