#include "daemon/server/socket_repair.h"

#include "base/log.h"
#include "base/text.h"
#include "daemon/common/event.h"
#include "proto/generation.h"

#define CHECK_MS 250

/* The wait before a repair. An `rm -r` would fail if files came back before it had finished. */
#define SETTLE_MS 50

int socket_repair_generation(struct server *server, struct error *err)
{
    struct generation *generation = &server->dispatcher->generation;
    const struct listener *listener = &server->listener;
    struct error before = generation->problem;
    bool is_first = !generation->number && !before.code, changed;

    if (!listener_has_socket(listener) && !listener_has_lock(listener)) {
        generation_release_file(generation);
        if (!generation->file)
            return error_set(err, ERR_SYSTEM, "nothing can be leased: the daemon has lost %s",
                             listener->path);
        return 0;
    }
    if (generation_ensure_file(generation, listener->path, listener->group, &changed)) {
        *err = generation->problem;
        if (strcmp(before.message, err->message) != 0)
            log_event("error", EVENT_SOCKET, "", "%s", err->message);
        return err->code;
    }
    if (changed && !is_first)
        log_event("warning", EVENT_SOCKET, "",
                  "%s" GENERATION_SUFFIX " was missing or changed, and has been written again",
                  listener->path);
    return 0;
}

static void note_failure(struct server *server, const struct error *why)
{
    struct error now;

    error_format(&now, why->code, "cannot take back %s, and will keep trying: %s",
                 server->listener.path, why->message);
    text_sanitize(now.message, false);
    if (strcmp(now.message, server->repair_problem.message) != 0)
        log_event("error", EVENT_SOCKET, "", "%s", now.message);
    server->repair_problem = now;
}

static void on_check(uv_timer_t *timer);

/* Repairs in the same order as a start, so that the generation file is there before any client. */
static void on_settled(uv_timer_t *timer)
{
    struct server *server = timer->data;
    struct listener *listener = &server->listener;
    bool had_socket = listener_has_socket(listener);
    struct error err, ignored;
    int rc = listener_reclaim(listener, &err);

    socket_repair_generation(server, &ignored);
    if (!rc && !had_socket)
        rc = listener_start(listener, timer->loop, &err);
    if (rc) {
        note_failure(server, &err);
    } else {
        server->repair_problem = (struct error){0};
        log_event("warning", EVENT_SOCKET, "",
                  had_socket
                      ? "the lock of %s was removed or replaced, and has been taken again"
                      : "%s was removed or replaced, and the daemon is listening there again",
                  listener->path);
    }
    uv_timer_start(timer, on_check, CHECK_MS, 0);
}

static void on_check(uv_timer_t *timer)
{
    struct server *server = timer->data;
    struct error ignored;

    if (!listener_has_socket(&server->listener) || !listener_has_lock(&server->listener)) {
        uv_timer_start(timer, on_settled, SETTLE_MS, 0);
        return;
    }
    server->repair_problem = (struct error){0};
    socket_repair_generation(server, &ignored);
    uv_timer_start(timer, on_check, CHECK_MS, 0);
}

void socket_repair_start(struct server *server)
{
    uv_timer_t *timer = &server->repair_timer;

    uv_timer_init(server->dispatcher->loop, timer);
    timer->data = server;
    uv_timer_start(timer, on_check, CHECK_MS, 0);
}

void socket_repair_stop(struct server *server)
{
    if (server->repair_timer.data)
        uv_timer_stop(&server->repair_timer);
}
