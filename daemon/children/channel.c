#include "daemon/children/channel.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/alloc.h"

/* A queued descriptor counts as this many bytes, so that the backlog limit bounds them too. */
#define DESCRIPTOR_COST_BYTES 4096

struct outgoing {
    STAILQ_ENTRY(outgoing) link;
    uint8_t *frame;
    size_t size, sent, cost_bytes;
    int fd;
};

struct channel {
    uv_poll_t poll;
    int socket;
    const struct channel_events *events;
    void *owner;
    struct frame_reader reader;
    STAILQ_HEAD(, outgoing) backlog;
    size_t backlog_bytes;
    unsigned descriptors_sent; /* since the peer was last seen to have read everything */
    bool ended;
    struct error send_failure;
};

static void on_poll(uv_poll_t *poll, int status, int events);

static void drop_first(struct channel *channel)
{
    struct outgoing *out = STAILQ_FIRST(&channel->backlog);

    STAILQ_REMOVE_HEAD(&channel->backlog, link);
    channel->backlog_bytes -= out->cost_bytes;
    if (out->fd >= 0)
        close(out->fd);
    free(out->frame);
    free(out);
}

static void update_interest(struct channel *channel)
{
    bool writing = !STAILQ_EMPTY(&channel->backlog) && !channel->send_failure.code;

    if (!channel->ended)
        uv_poll_start(&channel->poll, UV_READABLE | (writing ? UV_WRITABLE : 0), on_poll);
}

/* Shutting the read side makes the socket readable, so the owner hears of it from the loop. */
static void fail_sending(struct channel *channel, const struct error *why)
{
    channel->send_failure = *why;
    shutdown(channel->socket, SHUT_RD);
}

static void flush(struct channel *channel)
{
    struct outgoing *out;
    struct error err;

    while (!channel->send_failure.code && (out = STAILQ_FIRST(&channel->backlog))) {
        ssize_t sent = frame_write(channel->socket, out->frame + out->sent, out->size - out->sent,
                                   out->sent ? -1 : out->fd, &err);
        if (sent < 0)
            fail_sending(channel, &err);
        if (sent <= 0)
            break;
        out->sent += (size_t)sent;
        if (out->sent == out->size)
            drop_first(channel);
    }
    update_interest(channel);
}

static void end(struct channel *channel, const struct error *why)
{
    channel->ended = true;
    uv_poll_stop(&channel->poll);
    channel->events->ended(channel->owner,
                           channel->send_failure.code ? &channel->send_failure : why);
}

static void keep_partly_read(struct channel *channel)
{
    struct error ignored;

    if (channel->reader.fd < 0 || !channel->events->keep)
        return;

    int kept = channel->events->keep(channel->reader.fd, &ignored);
    channel->reader.fd = kept < 0 ? FRAME_FD_LOST : kept;
}

/* True if a frame was delivered. */
static bool read_one(struct channel *channel)
{
    ProtobufCMessage *message;
    struct error err;
    int fd;

    if (channel->ended)
        return false;
    if (frame_read(&channel->reader, channel->socket, &message, &fd, &err))
        end(channel, &err);
    if (!message) {
        keep_partly_read(channel);
        return false;
    }
    channel->events->message(channel->owner, message, fd);
    frame_free(message);
    return true;
}

void channel_drain(struct channel *channel)
{
    while (read_one(channel))
        ;
}

static void on_poll(uv_poll_t *poll, int status, int events)
{
    struct channel *channel = poll->data;

    /* libuv has stopped polling, as it does when a peer closes with our frames unread. */
    if (status < 0) {
        channel_drain(channel);
        if (!channel->ended)
            end(channel, &(struct error){ERR_DISCONNECTED, "the connection broke"});
        return;
    }
    if (events & UV_WRITABLE)
        flush(channel);
    /* One frame a turn, so that a peer which floods cannot starve the others. */
    if (events & UV_READABLE)
        read_one(channel);
}

struct channel *channel_open(uv_loop_t *loop, int socket, const struct channel_events *events,
                             void *owner)
{
    struct channel *channel = alloc_zeroed(1, sizeof *channel);

    if (uv_poll_init(loop, &channel->poll, socket)) {
        free(channel);
        return NULL;
    }
    channel->poll.data = channel;
    channel->socket = socket;
    channel->events = events;
    channel->owner = owner;
    frame_reader_init(&channel->reader, events->type, events->limit_bytes);
    STAILQ_INIT(&channel->backlog);
    update_interest(channel);
    return channel;
}

static void on_closed(uv_handle_t *handle)
{
    struct channel *channel = handle->data;

    while (!STAILQ_EMPTY(&channel->backlog))
        drop_first(channel);
    frame_reader_clear(&channel->reader);
    free(channel);
}

void channel_close(struct channel *channel)
{
    channel->ended = true;
    uv_close((uv_handle_t *)&channel->poll, on_closed);
}

bool channel_is_flushed(const struct channel *channel)
{
    return STAILQ_EMPTY(&channel->backlog);
}

unsigned channel_unread_descriptors(struct channel *channel)
{
    int unread_bytes;

    if (channel->descriptors_sent && channel_is_flushed(channel) &&
        ioctl(channel->socket, SIOCOUTQ, &unread_bytes) == 0 && unread_bytes == 0)
        channel->descriptors_sent = 0;
    return channel->descriptors_sent;
}

static int copy_descriptor(const struct channel *channel, int fd, struct error *err)
{
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);

    if (copy < 0)
        return error_set(err, ERR_LIMIT, "cannot queue a descriptor: %m");
    return channel->events->keep ? channel->events->keep(copy, err) : copy;
}

/* On success the channel owns the frame. */
static int enqueue(struct channel *channel, struct outgoing rest, struct error *err)
{
    if (rest.fd >= 0 && (rest.fd = copy_descriptor(channel, rest.fd, err)) < 0)
        return ERR_LIMIT;

    struct outgoing *out = alloc_zeroed(1, sizeof *out);
    *out = rest;
    out->cost_bytes = sizeof *out + out->size + (rest.fd >= 0 ? DESCRIPTOR_COST_BYTES : 0);
    STAILQ_INSERT_TAIL(&channel->backlog, out, link);
    channel->backlog_bytes += out->cost_bytes;
    if (channel->backlog_bytes > CHANNEL_BACKLOG_LIMIT_BYTES) {
        error_format(err, ERR_LIMIT, "more than %d MiB of frames went unread",
                     CHANNEL_BACKLOG_LIMIT_BYTES >> 20);
        fail_sending(channel, err);
    }
    update_interest(channel);
    return 0;
}

int channel_try_send(struct channel *channel, const ProtobufCMessage *message, int fd,
                     struct error *err)
{
    size_t size = 0;

    if (channel->send_failure.code)
        return 0;

    uint8_t *frame = frame_pack(message, &size);
    ssize_t sent = frame ? 0 : error_set(err, ERR_MEMORY, "no memory for a frame");
    if (frame && STAILQ_EMPTY(&channel->backlog))
        sent = frame_write(channel->socket, frame, size, fd, err);

    int rc = sent < 0 ? (int)sent : 0;
    if (!rc && (size_t)sent < size)
        rc = enqueue(channel,
                     (struct outgoing){
                         .frame = frame, .size = size, .sent = (size_t)sent, .fd = sent ? -1 : fd},
                     err);
    if (rc || (size_t)sent == size)
        free(frame);
    if (rc == ERR_LIMIT)
        return rc;
    if (rc)
        fail_sending(channel, err);
    channel->descriptors_sent += fd >= 0;
    return 0;
}

void channel_send(struct channel *channel, const ProtobufCMessage *message, int fd)
{
    struct error err;

    if (channel_try_send(channel, message, fd, &err))
        fail_sending(channel, &err);
}
