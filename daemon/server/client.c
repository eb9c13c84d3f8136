#include "daemon/server/client.h"

#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/log.h"
#include "daemon/children/channel.h"
#include "daemon/children/child.h"
#include "daemon/dispatch/buffer.h"
#include "daemon/monitor/fault_report.h"
#include "daemon/policy/wire.h"
#include "daemon/server/admission.h"
#include "daemon/server/command_line.h"
#include "daemon/server/request.h"

static const struct route {
    request_handler *handle;
    const char *privilege; /* what only the daemon's user and root may do */
    bool sees_deaths;      /* its answer must allow for each client that died before it came */
} ROUTES[] = {
    [OVD__REQUEST__BODY_HELLO] = {status_hello},
    [OVD__REQUEST__BODY_ADD_BUFFER] = {buffer_add},
    [OVD__REQUEST__BODY_RELEASE_BUFFER] = {buffer_release},
    [OVD__REQUEST__BODY_RUN] = {run_begin},
    [OVD__REQUEST__BODY_EXPLAIN] = {explain_begin, .sees_deaths = true},
    [OVD__REQUEST__BODY_STATUS] = {status_report, .sees_deaths = true},
    [OVD__REQUEST__BODY_LIST_DENIALS] = {deny_list},
    [OVD__REQUEST__BODY_ADD_DENIAL] = {deny_add, "add a denial", .sees_deaths = true},
    [OVD__REQUEST__BODY_REMOVE_DENIALS] = {deny_remove, "remove a denial"},
    [OVD__REQUEST__BODY_RELOAD_POLICY] = {status_reload_policy, "reload the policy"},
    [OVD__REQUEST__BODY_LIST_OVERRIDES] = {status_list_overrides},
    [OVD__REQUEST__BODY_ENROL] = {enrol_begin},
    [OVD__REQUEST__BODY_ASK_LEASE] = {lease_ask, .sees_deaths = true},
    [OVD__REQUEST__BODY_LIST_CLIENTS] = {roster_list, .sees_deaths = true},
    [OVD__REQUEST__BODY_LIST_FAULTS] = {fault_list, .sees_deaths = true},
    [OVD__REQUEST__BODY_CLEAR_FAULTS] = {fault_clear, "clear a fault report", .sees_deaths = true},
    [OVD__REQUEST__BODY_LIST_ACTIVITY] = {monitor_activity},
    [OVD__REQUEST__BODY_LIST_EVENTS] = {monitor_events, .sees_deaths = true},
    [OVD__REQUEST__BODY_METRICS] = {monitor_metrics, .sees_deaths = true},
    [OVD__REQUEST__BODY_WARM] = {explain_warm},
    [OVD__REQUEST__BODY_IMPORT_ENTRIES] = {merge_begin, "import"},
    [OVD__REQUEST__BODY_CHECK_LEASE] = {lease_check},
    [OVD__REQUEST__BODY_PREVIEW_DENIAL] = {deny_preview, "add a denial", .sees_deaths = true},
    [OVD__REQUEST__BODY_SHOW_POLICY] = {status_show_policy, "read the policy"},
    [OVD__REQUEST__BODY_OPEN_GENERATION_PAGE] = {enrol_open_page},
    [OVD__REQUEST__BODY_OPEN_FAULT_FILE] = {enrol_open_fault_file},
};

bool client_is_privileged(const struct client *client)
{
    return client->peer.uid == 0 || client->peer.uid == geteuid();
}

int client_check_privilege(const struct client *client, const char *deed, struct error *err)
{
    if (client_is_privileged(client))
        return 0;
    return error_set(err, ERR_PERMISSION,
                     "only root and the daemon's user (%u) may %s, not user %u", geteuid(), deed,
                     client->peer.uid);
}

bool client_may_see(const struct client *client, uid_t user)
{
    return client_is_privileged(client) || client->peer.uid == user;
}

/*
 * The kernel lets a user have only RLIMIT_NOFILE descriptors in sockets, and the daemon must still
 * be able to send some to its children. A client that has read all of its own can always get one.
 */
static int check_unread(const struct client *client, struct error *err)
{
    const struct client *other;
    unsigned unread = 0;

    if (!channel_unread_descriptors(client->channel))
        return 0;
    LIST_FOREACH (other, &client->daemon->clients, link)
        unread += channel_unread_descriptors(other->channel);
    if (unread < descriptors_shares().unread)
        return 0;
    return error_set(err, ERR_LIMIT,
                     "clients have left %u descriptors unread, which is half of the daemon's "
                     "RLIMIT_NOFILE: read the earlier replies first",
                     unread);
}

bool client_reply(struct client *client, uint64_t id, Ovd__Reply *reply, int fd)
{
    struct error err;

    reply->id = id;
    if (!client->channel)
        return true;
    if (fd < 0) {
        channel_send(client->channel, &reply->base, fd);
        return true;
    }
    if (!check_unread(client, &err) && !channel_try_send(client->channel, &reply->base, fd, &err))
        return true;
    client_refuse(client, id, &err);
    return false;
}

void client_refuse(struct client *client, uint64_t id, const struct error *why)
{
    struct error copy = *why;
    Ovd__Error error = wire_error(&copy);
    Ovd__Reply *reply = REPLY(ERROR, error, &error);

    client->unsettled |= why->code == ERR_UNSETTLED;
    reply->id = id;
    if (client->channel)
        channel_send(client->channel, &reply->base, -1);
}

/* A killed executor closes its copy of the socket before the driver has stopped its kernel. */
void client_introduce(struct client *client, const struct executor *executor)
{
    Ovd__Watch watch = OVD__WATCH__INIT;
    struct error err;

    if (!client->channel || !client->watches || executor_holds(executor, &client->socket))
        return;

    int pidfd = (int)syscall(SYS_pidfd_open, child_pid(executor->child), 0);
    if (pidfd < 0) {
        log_warn("cannot let the client with pid %d watch its executor: %m", client->peer.pid);
        return;
    }
    watch.device = (uint32_t)executor->device->index;
    if (channel_try_send(client->channel, &REPLY(WATCH, watch, &watch)->base, pidfd, &err))
        log_warn("cannot let the client with pid %d watch its executor: %s", client->peer.pid,
                 err.message);
    close(pidfd);
}

/* If there is no room for the goodbye, the client errs on the safe side and waits longer. */
static void hang_up(const struct client *client)
{
    Ovd__Empty goodbye = OVD__EMPTY__INIT;
    struct error ignored;

    if (client->watches)
        frame_send(client->socket.fd, &REPLY(GOODBYE, goodbye, &goodbye)->base, -1, 0, &ignored);
    shutdown(client->socket.fd, SHUT_RDWR);
}

static void on_closed(uv_handle_t *timer)
{
    struct client *client = timer->data;

    free(client->buffers);
    free(client->tallies);
    free(client);
}

/* End of file tells the client that nothing of it runs any more, so this waits for its requests. */
static void release_if_done(struct client *client)
{
    if (client->channel || client->request_count)
        return;
    buffer_release_all(client);
    if (!client->unsettled)
        hang_up(client);
    dispatcher_close_shared_fd(&client->daemon->dispatcher, &client->socket);
    client->daemon->client_count--;
    uv_close((uv_handle_t *)&client->hello_timer, on_closed);
}

void client_request_ended(struct client *client)
{
    client->request_count--;
    release_if_done(client);
}

/* `why` is NULL for an ordinary end. */
static void drop(struct client *client, const struct error *why)
{
    report_collect(client);
    if (why) {
        log_warn("dropping the client with pid %d: %s", client->peer.pid, why->message);
        client_refuse(client, 0, why);
    }
    /* A goodbye must not land in the middle of a frame, or tell of replies that never went. */
    client->watches &= channel_is_flushed(client->channel);
    channel_close(client->channel);
    client->channel = NULL;
    LIST_REMOVE(client, link);
    uv_timer_stop(&client->hello_timer);
    if (client->request_count)
        request_resume_all(client->daemon, client);
    release_if_done(client);
}

void client_drop_all(struct daemon *daemon)
{
    while (!LIST_EMPTY(&daemon->clients))
        drop(LIST_FIRST(&daemon->clients), NULL);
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

int client_keep_descriptor(int fd, struct error *err)
{
    return descriptors_keep(fd, descriptors_shares().first_buffer, err);
}

/* Ledgers have some room of their own, so that a job can get leases however many buffers are held.
 */
static int make_room(struct incoming *in, struct error *err)
{
    struct client *client = in->client;
    Ovd__Request__BodyCase kind = in->message->body_case;

    if (kind != OVD__REQUEST__BODY_ADD_BUFFER && kind != OVD__REQUEST__BODY_ENROL &&
        kind != OVD__REQUEST__BODY_RUN)
        return 0;
    client->wants_client_place = true;
    if (client->in_operator_place && admission_check_client(client, err))
        return ERR_LIMIT;
    client->in_operator_place = false;
    if (in->fd == -1)
        return 0;
    in->fd = kind == OVD__REQUEST__BODY_ENROL
                 ? descriptors_keep(in->fd, descriptors_shares().first_ledger, err)
                 : client_keep_descriptor(in->fd, err);
    return in->fd < 0 ? ERR_LIMIT : 0;
}

static int route(struct incoming *in, struct error *err)
{
    struct client *client = in->client;
    size_t kind = in->message->body_case;

    if (kind >= ARRAY_COUNT(ROUTES) || !ROUTES[kind].handle)
        return error_set(err, ERR_UNSUPPORTED, "this daemon does not know that kind of request");
    client->heard_ns = clock_now_ns();
    if (make_room(in, err))
        return ERR_LIMIT;
    if (ROUTES[kind].privilege && client_check_privilege(client, ROUTES[kind].privilege, err))
        return ERR_PERMISSION;
    if (client->unanswered >= CLIENT_MAX_REQUESTS && kind != OVD__REQUEST__BODY_RELEASE_BUFFER)
        return error_set(err, ERR_LIMIT, "a client may have %d requests in flight",
                         CLIENT_MAX_REQUESTS);
    /* A late release is still wanted, and a late hello must not leave the client half greeted. */
    if (kind != OVD__REQUEST__BODY_RELEASE_BUFFER && kind != OVD__REQUEST__BODY_HELLO &&
        client->heard_ns >= request_deadline_ns(in->message))
        return error_set(err, ERR_TIMEOUT, REQUEST_TOO_LATE);
    if (ROUTES[kind].sees_deaths)
        report_catch_up(client->daemon);
    return ROUTES[kind].handle(in, err);
}

static void on_message(void *owner, const ProtobufCMessage *message, int fd)
{
    struct incoming in = {owner, (const Ovd__Request *)message, fd};
    struct error err;

    if (check_protocol(&in, &err))
        drop(in.client, &err);
    else if (route(&in, &err))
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

    /* If the daemon was frozen, the hello may be waiting. */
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
    client->in_operator_place = true;

    struct client *evicted = admission_choose_evicted(client);
    if (evicted) {
        error_format(&err, ERR_LIMIT, "%s, and a newer connection needs this one's place",
                     err.message);
        drop(evicted, &err);
    }
}

void client_accept(struct daemon *daemon, int socket)
{
    static const struct channel_events EVENTS = {&ovd__request__descriptor,
                                                 FRAME_REQUEST_LIMIT_BYTES, on_message, on_ended,
                                                 client_keep_descriptor};
    struct client *client = alloc_zeroed(1, sizeof *client);

    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &client->peer,
                   &(socklen_t){sizeof client->peer}) == 0)
        client->channel = channel_open(daemon->dispatcher.loop, socket, &EVENTS, client);
    if (!client->channel) {
        close(socket);
        free(client);
        return;
    }
    client->daemon = daemon;
    client->serial = ++daemon->client_serial;
    client->ledger = -1;
    client->heard_ns = clock_now_ns();
    client->socket = shared_fd_new(SHARED_FD_CLIENT_SOCKET, socket, 0);
    client->buffers = alloc_zeroed(CLIENT_MAX_BUFFERS, sizeof(struct buffer *));
    uv_timer_init(daemon->dispatcher.loop, &client->hello_timer);
    client->hello_timer.data = client;
    uv_timer_start(&client->hello_timer, on_hello_overdue, CLIENT_HELLO_TIMEOUT_MS, 0);
    LIST_INSERT_HEAD(&daemon->clients, client, link);
    daemon->client_count++;
    admit(client);
    command_read_missing(daemon);
}
