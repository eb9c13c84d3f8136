#include "client/lib/exchange.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "client/lib/reply.h"

/* The daemon's deadline is earlier than the caller's by a tenth of the time left, up to this. */
#define DEADLINE_MARGIN_MS 50

enum exchange_state {
    EXCHANGE_SENDING,
    EXCHANGE_WAITING,
    EXCHANGE_FINISHED,  /* by a reply or by end-of-file; its caller has yet to look */
    EXCHANGE_UNSETTLED, /* a run whose caller has left, and which may still write */
};

struct exchange {
    LIST_ENTRY(exchange) link;
    uint64_t id;
    enum exchange_state state;
    pthread_cond_t wake; /* it has finished, or it is its caller's turn to read */
    Ovd__Reply *reply;
    int fd;
    struct exchange_buffers buffers;
};

static void discard(Ovd__Reply *reply, int fd)
{
    frame_free(reply);
    if (fd >= 0)
        close(fd);
}

/* No pthread_cond_destroy: after a fork it would wait for a thread that is not there. */
static void destroy(struct exchange *exchange)
{
    LIST_REMOVE(exchange, link);
    discard(exchange->reply, exchange->fd);
    free(exchange);
}

void exchange_destroy_all(struct connection *connection)
{
    for (struct exchange *each = LIST_FIRST(&connection->exchanges), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        destroy(each);
    }
}

bool exchange_any_awaited(const struct connection *connection)
{
    const struct exchange *each;

    LIST_FOREACH (each, &connection->exchanges, link)
        if (each->state != EXCHANGE_UNSETTLED)
            return true;
    return false;
}

static void finish(struct exchange *exchange)
{
    if (exchange->state == EXCHANGE_UNSETTLED) {
        destroy(exchange);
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
        discard(reply, fd);
        return;
    }
    exchange->reply = reply;
    exchange->fd = fd;

    /* Only end-of-file settles such a run, and a connection in use would never reach it. */
    if (leaves_unsettled(reply))
        connection_retire(connection);
    if (!leaves_unsettled(reply) || exchange->state != EXCHANGE_UNSETTLED)
        finish(exchange);
}

/* Takes one turn at reading, on behalf of every thread. Fails only at the deadline. */
static int receive(struct task *task, struct connection *connection)
{
    Ovd__Reply *reply;
    int fd;
    int rc = connection_receive(task, connection, &reply, &fd);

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

/* Every thread that stops waiting calls this, as it may be the one that was woken to read. */
static void pass_turn(struct connection *connection)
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

static int await_reply(struct task *task, struct connection *connection, struct exchange *exchange)
{
    static const char AWAITED[] = "the daemon's reply";
    int rc = 0;

    if (exchange->state == EXCHANGE_SENDING)
        exchange->state = EXCHANGE_WAITING;
    while (!rc && exchange->state == EXCHANGE_WAITING) {
        if (connection->receiving) {
            rc = task_wait(task, &exchange->wake, AWAITED);
            continue;
        }
        rc = receive(task, connection);
        /* A steady flow of replies for other threads must not keep this one past its deadline. */
        if (!rc && exchange->state == EXCHANGE_WAITING)
            rc = task_check_deadline(task, AWAITED);
    }
    return exchange->state == EXCHANGE_FINISHED ? 0 : rc;
}

static int take_reply(struct task *task, const struct connection *connection,
                      struct exchange *exchange, struct exchange_terms *terms)
{
    if (!exchange->reply && connection->fate.code)
        return task_fail(task, connection->fate.code, "the connection to the daemon broke: %s",
                         connection->fate.message);
    if (!exchange->reply)
        return task_fail(task, ERR_DISCONNECTED, "the daemon at %s went away before it replied",
                         task->client->target.address.sun_path);

    int rc = reply_check(exchange->reply, terms->request, &task->err);
    if (rc)
        return rc;
    terms->reply = exchange->reply;
    exchange->reply = NULL;
    if (reply_may_carry_fd(terms->reply)) {
        terms->reply_fd = exchange->fd;
        exchange->fd = -1;
    }
    return 0;
}

/* Early enough that a daemon in good health reports a timeout itself, which settles the run. */
static uint64_t wire_deadline(const struct task *task, const Ovd__Request *request)
{
    uint64_t margin_ns = clock_ms_until(task->deadline_ns) * NS_PER_MS / 10;

    /* A release must happen however late it arrives. */
    if (request->body_case == OVD__REQUEST__BODY_RELEASE_BUFFER)
        return 0;
    if (margin_ns > DEADLINE_MARGIN_MS * NS_PER_MS)
        margin_ns = DEADLINE_MARGIN_MS * NS_PER_MS;
    return task->deadline_ns - margin_ns;
}

static int converse(struct task *task, struct connection *connection, struct exchange *exchange,
                    struct exchange_terms *terms)
{
    Ovd__Request *request = terms->request;
    int rc = connection_send(task, connection, request, terms->request_fd);

    if (rc == ERR_TIMEOUT && request->body_case == OVD__REQUEST__BODY_RELEASE_BUFFER)
        connection_release_later(connection, request->release_buffer->id);
    if (rc)
        return rc;
    rc = await_reply(task, connection, exchange);
    if (!rc)
        return take_reply(task, connection, exchange, terms);
    if (request->body_case != OVD__REQUEST__BODY_RUN)
        return rc;
    return task_fail(task, ERR_UNSETTLED,
                     "timed out waiting for the daemon's reply: %s may still write to its outputs "
                     "until ovd_settle succeeds",
                     request->run->op);
}

int exchange_perform(struct task *task, struct connection *connection, struct exchange_terms *terms)
{
    Ovd__Request *request = terms->request;

    terms->reply = NULL;
    terms->reply_fd = -1;
    request->id = ++task->client->last_serial;
    request->deadline_ns = wire_deadline(task, request);

    /* The daemon would close the connection on it, at the cost of every other thread's call. */
    size_t size = protobuf_c_message_get_packed_size(&request->base);
    if (size > FRAME_REQUEST_LIMIT_BYTES)
        return task_fail(task, ERR_LIMIT, "the request has %zu bytes: expected at most %d", size,
                         FRAME_REQUEST_LIMIT_BYTES);

    struct exchange *exchange = malloc(sizeof *exchange);
    if (!exchange)
        return task_fail(task, ERR_MEMORY, "no memory for a request");
    *exchange = (struct exchange){.id = request->id, .wake = PTHREAD_COND_INITIALIZER, .fd = -1};
    if (terms->buffers)
        exchange->buffers = *terms->buffers;
    LIST_INSERT_HEAD(&connection->exchanges, exchange, link);

    int rc = converse(task, connection, exchange, terms);
    if (rc == ERR_UNSETTLED)
        exchange->state = EXCHANGE_UNSETTLED;
    else
        destroy(exchange);
    pass_turn(connection);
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

int exchange_settle(struct task *task, const struct exchange_buffers *buffers)
{
    struct connection *connection;
    int rc = 0;

    while ((connection = find_unsettled(task->client, buffers))) {
        if (rc)
            return task_fail(task, ERR_UNSETTLED, "an earlier op that timed out may still write%s",
                             buffers ? " to a buffer of this request, which was not sent" : "");
        connection_hold(connection);
        if (connection->receiving)
            task_wait(task, &task->client->changed, "an op");
        else
            receive(task, connection);
        pass_turn(connection);
        connection_drop(connection);
        rc = task_check_deadline(task, "an op");
    }
    return 0;
}

void exchange_sweep(ovd_client *client)
{
    struct task passed = {.client = client};

    exchange_settle(&passed, NULL);
}

int ovd_settle(ovd_client *client, int timeout_ms)
{
    struct task task;
    int rc = task_begin(&task, client, timeout_ms);

    if (!rc) {
        pthread_mutex_lock(&client->lock);
        rc = exchange_settle(&task, NULL);
        pthread_mutex_unlock(&client->lock);
    }
    return task_end(&task, rc);
}
