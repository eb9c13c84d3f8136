#include "daemon/monitor/http.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/log.h"
#include "base/text.h"
#include "daemon/children/descriptors.h"
#include "daemon/monitor/health.h"
#include "daemon/monitor/ledger_counts.h"
#include "daemon/monitor/metrics.h"

struct visit {
    uv_tcp_t socket; /* first, so that its callbacks lead back to the visit */
    TAILQ_ENTRY(visit) link;
    struct daemon *daemon;
    uv_timer_t deadline;
    uv_idle_t harvest;
    int open_handles;
    uint64_t cursor;
    uv_write_t write;
    char request[HTTP_REQUEST_LIMIT_BYTES + 1], *response;
    size_t received_bytes;
    bool has_asked;
};

static void on_closed(uv_handle_t *handle)
{
    struct visit *visit = handle->data;

    if (--visit->open_handles)
        return;
    free(visit->response);
    free(visit);
}

static void end_visit(struct visit *visit)
{
    if (uv_is_closing((uv_handle_t *)&visit->socket))
        return;
    TAILQ_REMOVE(&visit->daemon->http.visits, visit, link);
    visit->daemon->http.visit_count--;
    uv_close((uv_handle_t *)&visit->socket, on_closed);
    uv_close((uv_handle_t *)&visit->deadline, on_closed);
    uv_close((uv_handle_t *)&visit->harvest, on_closed);
}

static void on_written(uv_write_t *write, int status)
{
    (void)status;
    end_visit(write->handle->data);
}

static bool is_method(const struct visit *visit, const char *method)
{
    return strncmp(visit->request, method, strlen(method)) == 0;
}

static void respond(struct visit *visit, const char *status, const char *body)
{
    visit->response = alloc_format("HTTP/1.1 %s\r\n"
                                   "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                                   "Content-Length: %zu\r\nAllow: GET, HEAD\r\n"
                                   "Connection: close\r\n\r\n%s",
                                   status, strlen(body), is_method(visit, "HEAD ") ? "" : body);

    uv_buf_t whole = uv_buf_init(visit->response, (unsigned)strlen(visit->response));
    if (uv_write(&visit->write, (uv_stream_t *)&visit->socket, &whole, 1, on_written))
        end_visit(visit);
}

static void on_harvest_turn(uv_idle_t *harvest)
{
    struct visit *visit = harvest->data;

    if (!harvest_step(visit->daemon, &visit->cursor))
        return;
    uv_idle_stop(harvest);

    char *text = metrics_text(visit->daemon);
    respond(visit, "200 OK", text);
    free(text);
}

static void report_health(struct visit *visit)
{
    const struct machine *machine = &visit->daemon->dispatcher.machine;
    char body[4096] = "", problem[FAILURE_DETAIL_BYTES];

    for (int i = 0; i < machine->device_count; i++) {
        if (*health_of_device(visit->daemon, i, problem))
            text_append(body, sizeof body, "%s: %s\n", machine->devices[i].name, problem);
    }
    respond(visit, *body ? "503 Service Unavailable" : "200 OK", *body ? body : "ok\n");
}

static bool is_path(const struct visit *visit, const char *path)
{
    const char *target = strchr(visit->request, ' ') + 1;

    return strcspn(target, " ?") == strlen(path) && strncmp(target, path, strlen(path)) == 0;
}

static void route(struct visit *visit)
{
    if (!is_method(visit, "GET ") && !is_method(visit, "HEAD "))
        respond(visit, "405 Method Not Allowed", "expected GET or HEAD\n");
    else if (is_path(visit, "/metrics"))
        uv_idle_start(&visit->harvest, on_harvest_turn);
    else if (is_path(visit, "/healthz"))
        report_health(visit);
    else
        respond(visit, "404 Not Found", "expected /metrics or /healthz\n");
}

static void give_room(uv_handle_t *socket, size_t wanted, uv_buf_t *room)
{
    struct visit *visit = socket->data;

    (void)wanted;
    *room = uv_buf_init(visit->request + visit->received_bytes,
                        (unsigned)(HTTP_REQUEST_LIMIT_BYTES - visit->received_bytes));
}

static void on_read(uv_stream_t *socket, ssize_t size, const uv_buf_t *room)
{
    struct visit *visit = socket->data;

    (void)room;
    if (size < 0) {
        end_visit(visit);
        return;
    }
    visit->received_bytes += (size_t)size;

    bool whole = strstr(visit->request, "\n\r\n") || strstr(visit->request, "\n\n");
    if (!whole && visit->received_bytes < HTTP_REQUEST_LIMIT_BYTES)
        return;
    uv_read_stop(socket);
    visit->has_asked = true;
    if (whole)
        route(visit);
    else
        respond(visit, "431 Request Header Fields Too Large", "the limit is 8 KiB\n");
}

static void on_deadline(uv_timer_t *deadline)
{
    end_visit(deadline->data);
}

/* The oldest that has sent no whole request, or else the oldest. */
static struct visit *choose_evicted(const struct http *http)
{
    struct visit *visit;

    TAILQ_FOREACH (visit, &http->visits, link) {
        if (!visit->has_asked)
            return visit;
    }
    return TAILQ_FIRST(&http->visits);
}

static void on_connection(uv_stream_t *server, int status)
{
    struct daemon *daemon = server->data;
    struct http *http = &daemon->http;

    if (status < 0)
        return;
    while (http->visit_count >= descriptors_shares().http)
        end_visit(choose_evicted(http));

    struct visit *visit = alloc_zeroed(1, sizeof *visit);
    visit->daemon = daemon;
    visit->cursor = HARVEST_FROM_THE_START;
    visit->open_handles = 3;
    uv_tcp_init(server->loop, &visit->socket);
    uv_timer_init(server->loop, &visit->deadline);
    uv_idle_init(server->loop, &visit->harvest);
    visit->socket.data = visit->deadline.data = visit->harvest.data = visit;
    TAILQ_INSERT_TAIL(&http->visits, visit, link);
    http->visit_count++;
    uv_timer_start(&visit->deadline, on_deadline, HTTP_VISIT_TIMEOUT_MS, 0);
    if (uv_accept(server, (uv_stream_t *)&visit->socket) ||
        uv_read_start((uv_stream_t *)&visit->socket, give_room, on_read))
        end_visit(visit);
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

int http_start(struct daemon *daemon, struct error *err)
{
    struct sockaddr_storage address = daemon->options->http;
    uv_tcp_t *server = &daemon->http.server;
    char text[INET6_ADDRSTRLEN + 8];

    if (address.ss_family == AF_UNSPEC)
        return 0;
    TAILQ_INIT(&daemon->http.visits);
    uv_tcp_init(daemon->dispatcher.loop, server);
    server->data = daemon;

    int rc = uv_tcp_bind(server, (struct sockaddr *)&address, 0);
    if (!rc)
        rc = uv_listen((uv_stream_t *)server, SOMAXCONN, on_connection);
    if (!rc)
        rc = uv_tcp_getsockname(server, (struct sockaddr *)&address, &(int){sizeof address});
    format_address(&address, text, sizeof text);
    if (rc)
        return error_set(err, ERR_SYSTEM, "--http: cannot listen on %s: %s", text, uv_strerror(rc));
    log_info("metrics are at http://%s/metrics", text);
    return 0;
}

void http_stop(struct http *http)
{
    if (!http->server.data)
        return;
    while (http->visit_count)
        end_visit(TAILQ_FIRST(&http->visits));
    uv_close((uv_handle_t *)&http->server, NULL);
}
