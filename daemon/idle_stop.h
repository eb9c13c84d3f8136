/* --idle-stop: ends the loop once the daemon has had no client and no work for a while. */
#pragma once

#include "daemon/server/server.h"

struct idle_stop {
    uv_timer_t timer;
    struct server *server;
    uint64_t limit_ms;
    uint64_t busy_ms;       /* the loop's time when the daemon was last seen in use */
    uint64_t client_serial; /* the server's at that time, which shows a visit between two checks */
};

/* Does nothing if `limit_ms` is 0. */
void idle_stop_start(struct idle_stop *idle, struct server *server, uint64_t limit_ms);
