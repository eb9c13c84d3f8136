#include "client/lib/connection.h"

#include <assert.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "client/lib/reply.h"
#include "proto/spin.h"

int connection_create(struct api_call *api, struct connection **connection)
{
    struct connection *fresh = calloc(1, sizeof *fresh);

    if (!fresh)
        return api_call_fail(api, ERR_MEMORY, "no memory for a connection");
    fresh->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fresh->socket < 0) {
        free(fresh);
        return api_call_fail(api, ERR_SYSTEM, "socket: %m");
    }
    fresh->client = api->client;
    fresh->serial = ++api->client->last_serial;
    frame_reader_init(&fresh->reader, &ovd__reply__descriptor, FRAME_REPLY_LIMIT_BYTES);
    fresh->reader.spin_ns = spin_window_ns();
    LIST_INSERT_HEAD(&api->client->connections, fresh, link);
    *connection = connection_hold(fresh);
    return 0;
}

/* It skips pthread_cond_destroy, which after a fork would wait for a thread that is not there. */
void connection_remove_exchange(struct exchange *exchange)
{
    LIST_REMOVE(exchange, link);
    frame_free(exchange->reply);
    if (exchange->fd >= 0)
        close(exchange->fd);
    free(exchange);
}

static void destroy(struct connection *connection)
{
    LIST_REMOVE(connection, link);
    for (struct exchange *each = LIST_FIRST(&connection->exchanges), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        connection_remove_exchange(each);
    }
    /*
     * Only a forked child sees `receiving` set here. A thread of the parent may have been half-way
     * through changing these two, so they are left alone.
     */
    if (!connection->receiving) {
        frame_reader_clear(&connection->reader);
        executor_pidfds_clear(&connection->executors);
    }
    close(connection->socket);
    free(connection->releases);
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

static bool has_waiting_thread(const struct connection *connection)
{
    const struct exchange *each;

    LIST_FOREACH (each, &connection->exchanges, link)
        if (each->state != EXCHANGE_UNSETTLED)
            return true;
    return false;
}

void connection_drop(struct connection *connection)
{
    connection->holds--;
    if (!is_retired(connection) || has_waiting_thread(connection))
        return;
    if (!connection->holds && LIST_EMPTY(&connection->exchanges))
        destroy(connection);
    else
        shutdown(connection->socket, SHUT_WR); /* so that the daemon closes its side */
}

static void send_releases(struct connection *connection)
{
    while (connection->release_count && !connection->sending && !is_retired(connection)) {
        Ovd__ReleaseBuffer release = OVD__RELEASE_BUFFER__INIT;
        Ovd__Request *request = REQUEST(RELEASE_BUFFER, release_buffer, &release);
        struct error ignored;

        release.id = connection->releases[connection->release_count - 1];
        request->id = ++connection->client->last_serial;

        int rc = frame_send(connection->socket, &request->base, -1, 0, &ignored);
        if (rc == ERR_TIMEOUT)
            return;
        if (rc)
            connection_retire(connection);
        connection->release_count--;
    }
}

void connection_release_later(struct connection *connection, uint64_t buffer_id)
{
    uint64_t *ids = reallocarray(connection->releases, connection->release_count + 1, sizeof *ids);

    if (!ids) {
        /* The daemon releases all of a connection's buffers when it closes. */
        connection_retire(connection);
        return;
    }
    ids[connection->release_count++] = buffer_id;
    connection->releases = ids;
    send_releases(connection);
}

int connection_send(struct api_call *api, struct connection *connection,
                    const Ovd__Request *request, int fd)
{
    static const char AWAITED[] = "the daemon to take the request, which was not sent";
    ovd_client *client = connection->client;
    int rc = api_call_check_deadline(api, AWAITED);

    while (!rc && connection->sending && !is_retired(connection))
        rc = api_call_wait(api, &client->changed, AWAITED);
    if (rc)
        return rc;
    send_releases(connection);
    if (is_retired(connection))
        return CONNECTION_RETIRED;

    connection->sending = true;
    pthread_mutex_unlock(&client->lock);
    rc = frame_send(connection->socket, &request->base, fd, api->deadline_ns, &api->err);
    pthread_mutex_lock(&client->lock);
    connection->sending = false;
    pthread_cond_broadcast(&client->changed);

    /* Any failure but a timeout may have sent part of a frame, after which no frame can be read. */
    if (rc && rc != ERR_TIMEOUT)
        connection_retire(connection);
    if (rc == ERR_TIMEOUT || rc == ERR_PROTOCOL)
        return api_call_fail(api, ERR_TIMEOUT, "timed out waiting for %s", AWAITED);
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

static int read_frame(struct api_call *api, struct connection *connection, Ovd__Reply **reply,
                      int *fd)
{
    ovd_client *client = connection->client;
    ProtobufCMessage *message = NULL;
    int rc;

    assert(!connection->receiving);
    connection->receiving = true;
    pthread_mutex_unlock(&client->lock);
    if (connection->garbled)
        rc = skip_to_end(connection->socket, api->deadline_ns);
    else
        rc = frame_receive(&connection->reader, connection->socket, api->deadline_ns, &message, fd,
                           &api->err);
    if (message)
        executor_pidfds_update(&connection->executors, (Ovd__Reply *)message, fd);
    if (rc == ERR_DISCONNECTED &&
        executor_pidfds_await_exit(&connection->executors, api->deadline_ns, &api->err))
        rc = ERR_TIMEOUT;
    pthread_mutex_lock(&client->lock);
    connection->receiving = false;
    pthread_cond_broadcast(&client->changed);
    *reply = (Ovd__Reply *)message;
    return rc;
}

int connection_receive(struct api_call *api, struct connection *connection, Ovd__Reply **reply,
                       int *fd)
{
    *fd = -1;

    int rc = read_frame(api, connection, reply, fd);
    if (rc == ERR_TIMEOUT)
        return api_call_fail(api, ERR_TIMEOUT, "timed out waiting for the daemon's reply");
    if (rc == ERR_DISCONNECTED) {
        connection_retire(connection);
        return rc;
    }
    if (rc) {
        connection->end_reason = api->err;
        connection->garbled = true;
        connection_retire(connection);
        shutdown(connection->socket, SHUT_WR);
    } else if (*reply && (*reply)->id == 0 && (*reply)->body_case == OVD__REPLY__BODY_ERROR) {
        reply_error((*reply)->error, &connection->end_reason);
        connection_retire(connection);
    }
    send_releases(connection);
    return 0;
}
