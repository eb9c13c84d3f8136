#include "client/lib/connection.h"

#include <assert.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "client/lib/exchange.h"
#include "client/lib/reply.h"
#include "proto/spin.h"

int connection_create(struct task *task, struct connection **connection)
{
    struct connection *fresh = calloc(1, sizeof *fresh);

    if (!fresh)
        return task_fail(task, ERR_MEMORY, "no memory for a connection");
    fresh->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fresh->socket < 0) {
        free(fresh);
        return task_fail(task, ERR_SYSTEM, "socket: %m");
    }
    fresh->client = task->client;
    fresh->serial = ++task->client->last_serial;
    frame_reader_init(&fresh->reader, &ovd__reply__descriptor, FRAME_REPLY_LIMIT_BYTES);
    fresh->reader.spin_ns = spin_window_ns();
    LIST_INSERT_HEAD(&task->client->connections, fresh, link);
    *connection = connection_hold(fresh);
    return 0;
}

static void destroy(struct connection *connection)
{
    LIST_REMOVE(connection, link);
    exchange_destroy_all(connection);
    /* True only after a fork, which may have caught the reader half-way through a change. */
    if (!connection->receiving) {
        frame_reader_clear(&connection->reader);
        watch_clear(&connection->watch);
    }
    close(connection->socket);
    free(connection->unwanted);
    free(connection);
}

void connection_destroy_all(ovd_client *client)
{
    for (struct connection *each = LIST_FIRST(&client->connections), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        destroy(each);
    }
    client->current = NULL;
}

struct connection *connection_hold(struct connection *connection)
{
    connection->holds++;
    return connection;
}

static bool is_retired(const struct connection *connection)
{
    return connection->client->current != connection;
}

void connection_retire(struct connection *connection)
{
    if (is_retired(connection))
        return;
    connection->client->current = NULL;
    if (connection->token)
        *connection->token = 0;
}

void connection_drop(struct connection *connection)
{
    connection->holds--;
    if (!is_retired(connection) || exchange_any_awaited(connection))
        return;
    if (!connection->holds && LIST_EMPTY(&connection->exchanges))
        destroy(connection);
    else
        shutdown(connection->socket, SHUT_WR); /* asks the daemon for the end-of-file */
}

static void send_releases(struct connection *connection)
{
    while (connection->unwanted_count && !connection->sending && !is_retired(connection)) {
        Ovd__ReleaseBuffer release = OVD__RELEASE_BUFFER__INIT;
        Ovd__Request request = OVD__REQUEST__INIT;
        struct error ignored;

        release.id = connection->unwanted[connection->unwanted_count - 1];
        request.id = ++connection->client->last_serial;
        request.body_case = OVD__REQUEST__BODY_RELEASE_BUFFER;
        request.release_buffer = &release;

        int rc = frame_send(connection->socket, &request.base, -1, 0, &ignored);
        if (rc == ERR_TIMEOUT)
            return;
        if (rc)
            connection_retire(connection);
        connection->unwanted_count--;
    }
}

void connection_release_later(struct connection *connection, uint64_t buffer_id)
{
    uint64_t *ids = reallocarray(connection->unwanted, connection->unwanted_count + 1, sizeof *ids);

    if (!ids) {
        /* The daemon releases all of a connection's buffers when it closes. */
        connection_retire(connection);
        return;
    }
    ids[connection->unwanted_count++] = buffer_id;
    connection->unwanted = ids;
    send_releases(connection);
}

int connection_send(struct task *task, struct connection *connection, const Ovd__Request *request,
                    int fd)
{
    static const char AWAITED[] = "the daemon to take the request, which was not sent";
    ovd_client *client = connection->client;
    int rc = task_check_deadline(task, AWAITED);

    while (!rc && connection->sending && !is_retired(connection))
        rc = task_wait(task, &client->changed, AWAITED);
    if (rc)
        return rc;
    send_releases(connection);
    if (is_retired(connection))
        return CONNECTION_RETIRED;

    connection->sending = true;
    pthread_mutex_unlock(&client->lock);
    rc = frame_send(connection->socket, &request->base, fd, task->deadline_ns, &task->err);
    pthread_mutex_lock(&client->lock);
    connection->sending = false;
    pthread_cond_broadcast(&client->changed);

    /* Any other failure may have left part of a frame, which nothing can follow. */
    if (rc && rc != ERR_TIMEOUT)
        connection_retire(connection);
    if (rc == ERR_TIMEOUT || rc == ERR_PROTOCOL)
        return task_fail(task, ERR_TIMEOUT, "timed out waiting for %s", AWAITED);
    return rc == ERR_DISCONNECTED ? CONNECTION_RETIRED : rc;
}

static int skip_to_end(int socket, uint64_t deadline_ns)
{
    char discarded[4096];

    for (;;) {
        ssize_t got = recv(socket, discarded, sizeof discarded, MSG_DONTWAIT);
        if (got == 0 || (got < 0 && errno == ECONNRESET))
            return ERR_DISCONNECTED;

        int ms = (int)clock_ms_until(deadline_ns);
        if (ms == 0)
            return ERR_TIMEOUT;
        poll(&(struct pollfd){socket, POLLIN, 0}, 1, ms);
    }
}

static int read_frame(struct task *task, struct connection *connection, Ovd__Reply **reply, int *fd)
{
    ovd_client *client = connection->client;
    ProtobufCMessage *message = NULL;
    int rc;

    assert(!connection->receiving);
    connection->receiving = true;
    pthread_mutex_unlock(&client->lock);
    if (connection->garbled)
        rc = skip_to_end(connection->socket, task->deadline_ns);
    else
        rc = frame_receive(&connection->reader, connection->socket, task->deadline_ns, &message, fd,
                           &task->err);
    if (message)
        watch_update(&connection->watch, (Ovd__Reply *)message, fd);
    if (rc == ERR_DISCONNECTED && watch_await(&connection->watch, task->deadline_ns, &task->err))
        rc = ERR_TIMEOUT;
    pthread_mutex_lock(&client->lock);
    connection->receiving = false;
    pthread_cond_broadcast(&client->changed);
    *reply = (Ovd__Reply *)message;
    return rc;
}

int connection_receive(struct task *task, struct connection *connection, Ovd__Reply **reply,
                       int *fd)
{
    *fd = -1;

    int rc = read_frame(task, connection, reply, fd);
    if (rc == ERR_TIMEOUT)
        return task_fail(task, ERR_TIMEOUT, "timed out waiting for the daemon's reply");
    if (rc == ERR_DISCONNECTED) {
        connection_retire(connection);
        return rc;
    }
    if (rc) {
        connection->fate = task->err;
        connection->garbled = true;
        connection_retire(connection);
        shutdown(connection->socket, SHUT_WR);
    } else if (*reply && (*reply)->id == 0 && (*reply)->body_case == OVD__REPLY__BODY_ERROR) {
        reply_error((*reply)->error, &connection->fate);
        connection_retire(connection);
    }
    send_releases(connection);
    return 0;
}
