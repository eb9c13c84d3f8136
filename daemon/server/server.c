#include "daemon/server/server.h"

#include <sched.h>

#include "base/array.h"
#include "base/clock.h"

void server_init(struct server *server)
{
    TAILQ_INIT(&server->requests);
    uv_idle_init(server->dispatcher->loop, &server->spin);
}

static void on_spin(uv_idle_t *spin)
{
    if (clock_now_ns() < CONTAINER_OF(spin, struct server, spin)->spin_until_ns)
        sched_yield();
    else
        uv_idle_stop(spin);
}

void server_stay_awake(struct server *server)
{
    if (server->spin_window_ns) {
        server->spin_until_ns = clock_now_ns() + server->spin_window_ns;
        uv_idle_start(&server->spin, on_spin);
    }
}
