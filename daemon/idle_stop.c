#include "daemon/idle_stop.h"

#include "base/log.h"

#define CHECKS_PER_LIMIT 16

static void on_check(uv_timer_t *timer)
{
    struct idle_stop *idle = timer->data;
    struct server *server = idle->server;
    uint64_t now_ms = uv_now(timer->loop);

    if (server->client_count || server->client_serial != idle->client_serial ||
        server->dispatcher->in_progress_count) {
        idle->busy_ms = now_ms;
        idle->client_serial = server->client_serial;
    } else if (!server->stopping && now_ms - idle->busy_ms >= idle->limit_ms) {
        log_info("stopping, since no client has come for as long as --idle-stop allows");
        server->stopping = true;
        uv_stop(timer->loop);
    }
}

void idle_stop_start(struct idle_stop *idle, struct server *server, uint64_t limit_ms)
{
    uv_loop_t *loop = server->dispatcher->loop;
    uint64_t interval_ms = limit_ms / CHECKS_PER_LIMIT + 1;

    if (!limit_ms)
        return;
    *idle = (struct idle_stop){.server = server, .limit_ms = limit_ms, .busy_ms = uv_now(loop)};
    uv_timer_init(loop, &idle->timer);
    idle->timer.data = idle;
    uv_timer_start(&idle->timer, on_check, interval_ms, interval_ms);
}
