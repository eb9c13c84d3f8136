#include "client/lib/exchange.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "client/lib/reply.h"

/* The daemon's deadline is a tenth of the time left before the caller's, but at most this long. */
#define DEADLINE_MARGIN_MS 50

static void finish(struct exchange *exchange)
{
    if (exchange->state == EXCHANGE_UNSETTLED) {
        connection_remove_exchange(exchange);
        return;
    }
    exchange->state = EXCHANGE_FINISHED;
    pthread_cond_signal(&exchange->wake);
}

static bool leaves_unsettled(const Ovd__Reply *reply)
{
    return reply->body_case == OVD__REPLY__BODY_ERROR &&
           reply->error->code == OVD__ERROR_CODE__ERROR_UNSETTLED;
}

static struct exchange *find_unanswered(const struct connection *connection, uint64_t id)
{
    struct exchange *each;

    LIST_FOREACH (each, &connection->exchanges, link)
        if (each->id == id && !each->reply)
            break;
    return each;
}

static void deliver(struct connection *connection, Ovd__Reply *reply, int fd)
{
    struct exchange *exchange = find_unanswered(connection, reply->id);

    if (!exchange) {
        if (reply->body_case == OVD__REPLY__BODY_BUFFER)
            connection_release_later(connection, reply->buffer->id);
        frame_free(reply);
        if (fd >= 0)
            close(fd);
        return;
    }
    exchange->reply = reply;
    exchange->fd = fd;

    /* Only end-of-file settles such a run, and only a retired connection gets end-of-file. */
    if (leaves_unsettled(reply))
        connection_retire(connection);
    if (!leaves_unsettled(reply) || exchange->state != EXCHANGE_UNSETTLED)
        finish(exchange);
}

/* Reads one frame, and delivers it to whichever thread awaits it. Fails only at the deadline. */
static int receive(struct api_call *api, struct connection *connection)
{
    Ovd__Reply *reply;
    int fd;
    int rc = connection_receive(api, connection, &reply, &fd);

    if (reply)
        deliver(connection, reply, fd);
    if (rc != ERR_DISCONNECTED)
        return rc;
    for (struct exchange *each = LIST_FIRST(&connection->exchanges), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        finish(each);
    }
    return 0;
}

/* Every thread that stops waiting calls this, as it may have been woken to be the next reader. */
static void wake_next_reader(struct connection *connection)
{
    struct exchange *each;

    if (connection->receiving)
        return;
    LIST_FOREACH (each, &connection->exchanges, link) {
        if (each->state == EXCHANGE_WAITING) {
            pthread_cond_signal(&each->wake);
            return;
        }
    }
}

static int await_reply(struct api_call *api, struct connection *connection,
                       struct exchange *exchange)
{
    static const char AWAITED[] = "the daemon's reply";
    int rc = 0;

    if (exchange->state == EXCHANGE_SENDING)
        exchange->state = EXCHANGE_WAITING;
    while (!rc && exchange->state == EXCHANGE_WAITING) {
        if (connection->receiving) {
            rc = api_call_wait(api, &exchange->wake, AWAITED);
            continue;
        }
        rc = receive(api, connection);
        /* A steady flow of replies for other threads must not keep this one past its deadline. */
        if (!rc && exchange->state == EXCHANGE_WAITING)
            rc = api_call_check_deadline(api, AWAITED);
    }
    return exchange->state == EXCHANGE_FINISHED ? 0 : rc;
}

static int take_reply(struct api_call *api, const struct connection *connection,
                      struct exchange *exchange, struct exchange_args *args)
{
    if (!exchange->reply && connection->end_reason.code)
        return api_call_fail(api, connection->end_reason.code,
                             "the connection to the daemon broke: %s",
                             connection->end_reason.message);
    if (!exchange->reply)
        return api_call_fail(api, ERR_DISCONNECTED, "the daemon at %s went away before it replied",
                             api->client->endpoint.address.sun_path);

    int rc = reply_check(exchange->reply, args->request, &api->err);
    if (rc)
        return rc;
    args->reply = exchange->reply;
    exchange->reply = NULL;
    if (reply_may_carry_fd(args->reply)) {
        args->reply_fd = exchange->fd;
        exchange->fd = -1;
    }
    return 0;
}

/*
 * The deadline to send. It is earlier than the caller's, so that a healthy daemon reports the
 * timeout itself. That reply settles the run, whereas the caller's own timeout would leave it
 * unsettled.
 */
static uint64_t wire_deadline(const struct api_call *api, const Ovd__Request *request)
{
    uint64_t margin_ns = clock_ms_until(api->deadline_ns) * NS_PER_MS / 10;

    /* A release must happen however late it arrives. */
    if (request->body_case == OVD__REQUEST__BODY_RELEASE_BUFFER)
        return 0;
    if (margin_ns > DEADLINE_MARGIN_MS * NS_PER_MS)
        margin_ns = DEADLINE_MARGIN_MS * NS_PER_MS;
    return api->deadline_ns - margin_ns;
}

static int send_and_wait(struct api_call *api, struct connection *connection,
                         struct exchange *exchange, struct exchange_args *args)
{
    Ovd__Request *request = args->request;
    int rc = connection_send(api, connection, request, args->request_fd);

    if (rc == ERR_TIMEOUT && request->body_case == OVD__REQUEST__BODY_RELEASE_BUFFER)
        connection_release_later(connection, request->release_buffer->id);
    if (rc)
        return rc;
    rc = await_reply(api, connection, exchange);
    if (!rc)
        return take_reply(api, connection, exchange, args);
    if (request->body_case != OVD__REQUEST__BODY_RUN)
        return rc;
    return api_call_fail(
        api, ERR_UNSETTLED,
        "timed out waiting for the daemon's reply: %s may still write to its outputs "
        "until ovd_settle succeeds",
        request->run->op);
}

int exchange_perform(struct api_call *api, struct connection *connection,
                     struct exchange_args *args)
{
    Ovd__Request *request = args->request;

    args->reply = NULL;
    args->reply_fd = -1;
    request->id = ++api->client->last_serial;
    request->deadline_ns = wire_deadline(api, request);

    /* An oversized frame would make the daemon hang up, which fails other threads' calls too. */
    size_t size = protobuf_c_message_get_packed_size(&request->base);
    if (size > FRAME_REQUEST_LIMIT_BYTES)
        return api_call_fail(api, ERR_LIMIT, "the request has %zu bytes: expected at most %d", size,
                             FRAME_REQUEST_LIMIT_BYTES);

    struct exchange *exchange = malloc(sizeof *exchange);
    if (!exchange)
        return api_call_fail(api, ERR_MEMORY, "no memory for a request");
    *exchange = (struct exchange){.id = request->id, .wake = PTHREAD_COND_INITIALIZER, .fd = -1};
    if (args->buffers)
        exchange->buffers = *args->buffers;
    LIST_INSERT_HEAD(&connection->exchanges, exchange, link);

    int rc = send_and_wait(api, connection, exchange, args);
    if (rc == ERR_UNSETTLED)
        exchange->state = EXCHANGE_UNSETTLED;
    else
        connection_remove_exchange(exchange);
    wake_next_reader(connection);
    return rc;
}

static bool overlap(const struct exchange_buffers *a, const struct exchange_buffers *b)
{
    for (size_t i = 0; i < a->count; i++)
        for (size_t j = 0; j < b->count; j++)
            if (a->serials[i] == b->serials[j])
                return true;
    return false;
}

static struct connection *find_unsettled(ovd_client *client, const struct exchange_buffers *buffers)
{
    struct connection *connection;
    struct exchange *each;

    LIST_FOREACH (connection, &client->connections, link)
        LIST_FOREACH (each, &connection->exchanges, link)
            if (each->state == EXCHANGE_UNSETTLED && (!buffers || overlap(&each->buffers, buffers)))
                return connection;
    return NULL;
}

int exchange_settle(struct api_call *api, const struct exchange_buffers *buffers)
{
    struct connection *connection;
    int rc = 0;

    while ((connection = find_unsettled(api->client, buffers))) {
        if (rc)
            return api_call_fail(api, ERR_UNSETTLED,
                                 "an earlier op that timed out may still write%s",
                                 buffers ? " to a buffer of this request, which was not sent" : "");
        connection_hold(connection);
        if (connection->receiving)
            api_call_wait(api, &api->client->changed, "an op");
        else
            receive(api, connection);
        wake_next_reader(connection);
        connection_drop(connection);
        rc = api_call_check_deadline(api, "an op");
    }
    return 0;
}

int ovd_settle(ovd_client *client, int timeout_ms)
{
    struct api_call api;
    int rc = api_call_begin(&api, client, timeout_ms);

    if (!rc) {
        pthread_mutex_lock(&client->lock);
        rc = exchange_settle(&api, NULL);
        pthread_mutex_unlock(&client->lock);
    }
    return api_call_end(&api, rc);
}
