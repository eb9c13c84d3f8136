#include "daemon/server/connection.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/log.h"
#include "daemon/children/channel.h"
#include "daemon/dispatch/guard_turns.h"
#include "daemon/server/admission.h"
#include "daemon/server/command_line.h"
#include "daemon/server/request.h"

/* `why` is NULL for an ordinary end. */
static void drop(struct client *client, const struct error *why)
{
    client->server->client_leaving(client);
    guard_turns_end(client->server->dispatcher, client->serial);
    if (why) {
        log_warn("dropping the client with pid %d: %s", client->peer.pid, why->message);
        client_refuse(client, 0, why);
    }
    /* With replies unsent, send no goodbye: it could land in the middle of a frame. */
    client->watches &= channel_is_flushed(client->channel);
    channel_close(client->channel);
    client->channel = NULL;
    LIST_REMOVE(client, link);
    uv_timer_stop(&client->hello_timer);
    if (client->request_count)
        request_resume_all(client->server, client);
    client_release_if_done(client);
}

void connection_drop_all(struct server *server)
{
    while (!LIST_EMPTY(&server->clients))
        drop(LIST_FIRST(&server->clients), NULL);
}

/* A breach of these rules ends the connection. */
static int check_protocol(const struct incoming *in, struct error *err)
{
    const Ovd__Request *message = in->message;
    bool hello = message->body_case == OVD__REQUEST__BODY_HELLO;
    bool gives_buffer = message->body_case == OVD__REQUEST__BODY_ADD_BUFFER &&
                        (message->add_buffer->kind == OVD__BUFFER_KIND__BUFFER_MEMFD ||
                         message->add_buffer->kind == OVD__BUFFER_KIND__BUFFER_VMM);
    bool needs_fd = gives_buffer || message->body_case == OVD__REQUEST__BODY_ENROL;

    if (message->id == 0)
        return error_set(err, ERR_PROTOCOL, "a request's id must not be 0");
    if (hello == in->client->greeted)
        return error_set(err, ERR_PROTOCOL, "hello must be the first request, and come only once");
    if (needs_fd != (in->fd != -1))
        return error_set(err, ERR_PROTOCOL, "the request %s a descriptor",
                         needs_fd ? "came without" : "must not carry");
    return 0;
}

/*
 * A request to add a buffer, enrol or run needs a client's slot, and room for its descriptor.
 * Ledgers have a range of descriptors of their own, so that a job can get leases however many
 * buffers are held.
 */
static int claim_slot(struct incoming *in, struct error *err)
{
    struct client *client = in->client;
    Ovd__Request__BodyCase kind = in->message->body_case;

    if (kind != OVD__REQUEST__BODY_ADD_BUFFER && kind != OVD__REQUEST__BODY_ENROL &&
        kind != OVD__REQUEST__BODY_RUN)
        return 0;
    client->wants_client_slot = true;
    if (client->in_operator_slot && admission_check_client(client, err))
        return ERR_LIMIT;
    client->in_operator_slot = false;
    if (in->fd == -1)
        return 0;
    in->fd = kind == OVD__REQUEST__BODY_ENROL
                 ? descriptors_keep(in->fd, descriptors_shares().first_ledger, err)
                 : client_keep_descriptor(in->fd, err);
    return in->fd < 0 ? ERR_LIMIT : 0;
}

static int route_request(struct incoming *in, struct error *err)
{
    struct client *client = in->client;
    struct server *server = client->server;
    size_t kind = in->message->body_case;

    if (kind >= server->route_count || !server->routes[kind].handle)
        return error_set(err, ERR_UNSUPPORTED, "this daemon does not know that kind of request");
    client->last_request_ns = clock_now_ns();
    if (claim_slot(in, err))
        return ERR_LIMIT;
    if (server->routes[kind].privilege &&
        client_check_privilege(client, server->routes[kind].privilege, err))
        return ERR_PERMISSION;
    if (client->unanswered >= CLIENT_MAX_REQUESTS && kind != OVD__REQUEST__BODY_RELEASE_BUFFER)
        return error_set(err, ERR_LIMIT, "a client may have %d requests in flight",
                         CLIENT_MAX_REQUESTS);
    /* A late release is still wanted, and a late hello must not leave the client half greeted. */
    if (kind != OVD__REQUEST__BODY_RELEASE_BUFFER && kind != OVD__REQUEST__BODY_HELLO &&
        client->last_request_ns >= request_deadline_ns(in->message))
        return error_set(err, ERR_TIMEOUT, REQUEST_TOO_LATE);
    if (server->routes[kind].needs_exits)
        server->collect_exits(server);
    return server->routes[kind].handle(in, err);
}

static void on_message(void *owner, const ProtobufCMessage *message, int fd)
{
    struct incoming in = {owner, (const Ovd__Request *)message, fd};
    struct error err;

    if (check_protocol(&in, &err))
        drop(in.client, &err);
    else if (route_request(&in, &err))
        client_refuse(in.client, in.message->id, &err);
    if (in.fd >= 0)
        close(in.fd);
}

static void on_ended(void *owner, const struct error *why)
{
    drop(owner, why->code == ERR_DISCONNECTED ? NULL : why);
}

static void on_hello_overdue(uv_timer_t *timer)
{
    struct client *client = timer->data;

    /* If the daemon itself was frozen, the hello may have come in time and be unread. */
    channel_drain(client->channel);
    if (client->channel && !client->greeted)
        drop(client, &(struct error){ERR_PROTOCOL, "no hello came in time"});
}

static void admit(struct client *client)
{
    struct error err;

    if (!admission_check_client(client, &err))
        return;
    if (!admission_allows_operator(client)) {
        drop(client, &err);
        return;
    }
    client->in_operator_slot = true;

    struct client *evicted = admission_choose_evicted(client);
    if (evicted) {
        error_format(&err, ERR_LIMIT, "%s, and a newer connection needs this one's place",
                     err.message);
        drop(evicted, &err);
    }
}

void connection_accept(struct server *server, int socket)
{
    static const struct channel_events EVENTS = {&ovd__request__descriptor,
                                                 FRAME_REQUEST_LIMIT_BYTES, on_message, on_ended,
                                                 client_keep_descriptor};
    struct client *client = alloc_zeroed(1, sizeof *client);

    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &client->peer,
                   &(socklen_t){sizeof client->peer}) == 0)
        client->channel = channel_open(server->dispatcher->loop, socket, &EVENTS, client);
    if (!client->channel) {
        close(socket);
        free(client);
        return;
    }
    client->server = server;
    client->serial = ++server->client_serial;
    client->ledger = -1;
    client->last_request_ns = clock_now_ns();
    client->socket = shared_fd_new(SHARED_FD_CLIENT_SOCKET, socket, 0);
    client->buffers = alloc_zeroed(BUFFER_SLOTS, sizeof(struct buffer *));
    uv_timer_init(server->dispatcher->loop, &client->hello_timer);
    client->hello_timer.data = client;
    uv_timer_start(&client->hello_timer, on_hello_overdue, CLIENT_HELLO_TIMEOUT_MS, 0);
    LIST_INSERT_HEAD(&server->clients, client, link);
    server->client_count++;
    admit(client);
    command_line_read_missing(server);
}
