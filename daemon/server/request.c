#include "daemon/server/request.h"

#include <assert.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"

/* Time kept back from optional waiting, for an executor to start and the reference to run. */
#define RESERVE_MS 2000

uint64_t request_deadline_ns(const Ovd__Request *message)
{
    return message->deadline_ns ? message->deadline_ns : CLOCK_NEVER;
}

void *request_new(const struct incoming *in, const struct request_kind *kind)
{
    struct request *request = alloc_zeroed(1, kind->size);
    struct server *server = in->client->server;

    request->kind = kind;
    request->client = in->client;
    request->id = in->message->id;
    request->started_ns = clock_now_ns();
    request->deadline_ns = request_deadline_ns(in->message);
    uv_timer_init(server->dispatcher->loop, &request->timer);
    request->timer.data = request;
    TAILQ_INSERT_TAIL(&server->requests, request, link);
    in->client->request_count++;
    in->client->unanswered++;
    return request;
}

static void on_closed(uv_handle_t *timer)
{
    struct request *request = timer->data;

    TAILQ_REMOVE(&request->client->server->requests, request, link);
    if (request->kind->release)
        request->kind->release(request);
    request->client->request_count--;
    client_release_if_done(request->client);
    free(request);
}

static void end(struct request *request)
{
    assert(!request->answered);
    request->answered = true;
    request->client->unanswered--;
    uv_close((uv_handle_t *)&request->timer, on_closed);
}

bool request_reply(struct request *request, Ovd__Reply *reply, int fd)
{
    bool sent = client_reply(request->client, request->id, reply, fd);

    end(request);
    return sent;
}

void request_fail(struct request *request, const struct error *why)
{
    client_refuse(request->client, request->id, why);
    end(request);
}

static void on_timer(uv_timer_t *timer)
{
    struct request *request = timer->data;

    request->kind->resume(request);
}

void request_wait(struct request *request, uint64_t until_ns)
{
    if (until_ns > request->deadline_ns)
        until_ns = request->deadline_ns;
    /* At least 1 ms: the loop's clock is coarser than ours, and a timer of 0 would spin. */
    if (until_ns != CLOCK_NEVER)
        uv_timer_start(&request->timer, on_timer, clock_ms_until(until_ns) + 1, 0);
}

uint64_t request_wait_limit_ns(const struct request *request)
{
    if (request->deadline_ns == CLOCK_NEVER || request->deadline_ns <= request->started_ns)
        return request->deadline_ns;

    uint64_t half_ns = (request->deadline_ns - request->started_ns) / 2;
    return request->deadline_ns -
           (half_ns < RESERVE_MS * NS_PER_MS ? half_ns : RESERVE_MS * NS_PER_MS);
}

bool request_is_abandoned(const struct request *request)
{
    return !request->client->channel || clock_now_ns() >= request->deadline_ns;
}

void request_fail_late(struct request *request)
{
    request_fail(request, &(struct error){ERR_TIMEOUT, REQUEST_TOO_LATE});
}

bool request_awaits_store(struct request *request)
{
    const struct dispatcher *dispatcher = request->client->server->dispatcher;
    uint64_t until_ns = store_busy_until_ns(dispatcher->denylist.store);

    if (!until_ns)
        until_ns = store_busy_until_ns(dispatcher->faults.store);
    if (!until_ns)
        until_ns = archive_busy_until_ns(&dispatcher->archive);
    if (until_ns)
        uv_timer_start(&request->timer, on_timer, clock_ms_until(until_ns) + 1, 0);
    return until_ns != 0;
}

bool request_any_delays_shutdown(const struct server *server)
{
    const struct request *request;

    TAILQ_FOREACH (request, &server->requests, link) {
        if (request->delays_shutdown && !request->answered)
            return true;
    }
    return false;
}

void request_resume_all(struct server *server, const struct client *client)
{
    struct request *request;

    TAILQ_FOREACH (request, &server->requests, link) {
        if (!request->answered && request->kind->resume && (!client || request->client == client))
            request->kind->resume(request);
    }
}
