#include "daemon/server/socket_repair.h"

#include "base/log.h"
#include "base/text.h"
#include "daemon/common/event.h"
#include "daemon/daemon.h"
#include "proto/generation.h"

#define CHECK_MS 250

/* An `rm -r` that is under way would fail if files came back before it had finished. */
#define SETTLE_MS 50

int upkeep_generation(struct daemon *daemon, struct error *err)
{
    struct generation *generation = &daemon->dispatcher.generation;
    const struct listener *listener = &daemon->listener;
    struct error before = generation->problem;
    bool is_first = !generation->number && !before.code, changed;

    if (!listener_has_socket(listener) && !listener_has_lock(listener)) {
        generation_yield(generation);
        if (!generation->file)
            return error_set(err, ERR_SYSTEM, "nothing can be leased: the daemon has lost %s",
                             listener->path);
        return 0;
    }
    if (generation_keep(generation, listener->path, listener->group, &changed)) {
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

static void note_failure(struct daemon *daemon, const struct error *why)
{
    struct error now;

    error_format(&now, why->code, "cannot take back %s, and will keep trying: %s",
                 daemon->listener.path, why->message);
    text_sanitize(now.message, false);
    if (strcmp(now.message, daemon->upkeep.problem.message) != 0)
        log_event("error", EVENT_SOCKET, "", "%s", now.message);
    daemon->upkeep.problem = now;
}

static void on_check(uv_timer_t *timer);

/* In the order of a start, so that the generation file is there before any client is. */
static void on_settled(uv_timer_t *timer)
{
    struct daemon *daemon = timer->data;
    struct listener *listener = &daemon->listener;
    bool had_socket = listener_has_socket(listener);
    struct error err, ignored;
    int rc = listener_reclaim(listener, &err);

    upkeep_generation(daemon, &ignored);
    if (!rc && !had_socket)
        rc = listener_start(listener, timer->loop, &err);
    if (rc) {
        note_failure(daemon, &err);
    } else {
        daemon->upkeep.problem = (struct error){0};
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
    struct daemon *daemon = timer->data;
    struct error ignored;

    if (!listener_has_socket(&daemon->listener) || !listener_has_lock(&daemon->listener)) {
        uv_timer_start(timer, on_settled, SETTLE_MS, 0);
        return;
    }
    daemon->upkeep.problem = (struct error){0};
    upkeep_generation(daemon, &ignored);
    uv_timer_start(timer, on_check, CHECK_MS, 0);
}

void upkeep_start(struct daemon *daemon)
{
    uv_timer_t *timer = &daemon->upkeep.timer;

    uv_timer_init(daemon->dispatcher.loop, timer);
    timer->data = daemon;
    uv_timer_start(timer, on_check, CHECK_MS, 0);
}

void upkeep_stop(struct daemon *daemon)
{
    if (daemon->upkeep.timer.data)
        uv_timer_stop(&daemon->upkeep.timer);
}
