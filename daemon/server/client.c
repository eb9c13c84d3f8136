#include "daemon/server/client.h"

#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "daemon/children/channel.h"
#include "daemon/children/child.h"
#include "daemon/policy/to_proto.h"

bool client_is_privileged(const struct client *client)
{
    return client->peer.uid == 0 || client->peer.uid == geteuid();
}

int client_check_privilege(const struct client *client, const char *action, struct error *err)
{
    if (client_is_privileged(client))
        return 0;
    return error_set(err, ERR_PERMISSION,
                     "only root and the daemon's user (%u) may %s, not user %u", geteuid(), action,
                     client->peer.uid);
}

char *client_describe_author(const struct client *client, const char *name,
                             char out[CLIENT_AUTHOR_BYTES])
{
    snprintf(out, CLIENT_AUTHOR_BYTES, *name ? "%.64s (uid %u)" : "%suid %u", name,
             client->peer.uid);
    return text_sanitize(out, false);
}

bool client_may_see(const struct client *client, uid_t user)
{
    return client_is_privileged(client) || client->peer.uid == user;
}

/*
 * Linux lets a user have only RLIMIT_NOFILE descriptors in flight in sockets, and the daemon needs
 * some of those for its children. So clients' unread descriptors are capped. A client that has read
 * all of its own can always get one more.
 */
static int check_unread(const struct client *client, struct error *err)
{
    const struct client *other;
    unsigned unread = 0;

    if (!channel_unread_descriptors(client->channel))
        return 0;
    LIST_FOREACH (other, &client->server->clients, link)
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
    Ovd__Error error = to_proto_error(&copy);
    Ovd__Reply *reply = REPLY(ERROR, error, &error);

    client->unsettled |= why->code == ERR_UNSETTLED;
    reply->id = id;
    if (client->channel)
        channel_send(client->channel, &reply->base, -1);
}

/*
 * If the daemon dies, end of file does not prove that the client's buffers are at rest: a killed
 * executor closes its copy of the socket before the driver has stopped its kernel. The pidfd does.
 */
void client_send_watch(struct client *client, const struct executor *executor)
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

/* The goodbye says that nothing is running. If it cannot be sent, the client just waits longer. */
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
    free(client->ledger_counts);
    free(client);
}

void client_release_if_done(struct client *client)
{
    if (client->channel || client->request_count)
        return;
    for (size_t slot = 0; slot < BUFFER_SLOTS; slot++)
        buffer_empty_slot(client->buffers, slot);
    if (!client->unsettled)
        hang_up(client);
    dispatcher_close_shared_fd(client->server->dispatcher, &client->socket);
    client->server->client_count--;
    uv_close((uv_handle_t *)&client->hello_timer, on_closed);
}

int client_keep_descriptor(int fd, struct error *err)
{
    return descriptors_keep(fd, descriptors_shares().first_buffer, err);
}
