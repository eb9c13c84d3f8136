#include "proto/frame.h"

#include <endian.h>
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"

/*
 * Has room for two descriptors. If a peer sends a second, it arrives and can be refused, so
 * MSG_CTRUNC with none means that this process has run out of descriptors.
 */
union descriptor_space {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(2 * sizeof(int))];
};

void frame_reader_init(struct frame_reader *reader, const ProtobufCMessageDescriptor *type,
                       uint32_t limit_bytes)
{
    *reader = (struct frame_reader){.type = type, .limit_bytes = limit_bytes, .fd = -1};
}

void frame_reader_clear(struct frame_reader *reader)
{
    free(reader->body);
    if (reader->fd >= 0)
        close(reader->fd);
    reader->body = NULL;
    reader->received_bytes = 0;
    reader->fd = -1;
}

static int take_descriptors(struct frame_reader *reader, struct msghdr *header, struct error *err)
{
    struct cmsghdr *control = CMSG_FIRSTHDR(header);
    size_t count = control ? (control->cmsg_len - CMSG_LEN(0)) / sizeof(int) : 0;
    int rc = 0;

    for (size_t i = 0; i < count; i++) {
        int fd;
        memcpy(&fd, CMSG_DATA(control) + i * sizeof fd, sizeof fd);
        if (reader->fd == -1) {
            reader->fd = fd;
        } else {
            close(fd);
            rc = error_set(err, ERR_PROTOCOL, "a frame carried more than one descriptor");
        }
    }
    if (reader->fd == -1 && header->msg_flags & MSG_CTRUNC)
        reader->fd = FRAME_FD_LOST;
    return rc;
}

/* Never reads past the frame's end, so a descriptor always belongs to the current frame. */
static int fill(struct frame_reader *reader, int socket, void *to, size_t size, struct error *err)
{
    union descriptor_space space;
    struct msghdr header = {.msg_iov = &(struct iovec){to, size},
                            .msg_iovlen = 1,
                            .msg_control = &space,
                            .msg_controllen = sizeof space};
    ssize_t got = recvmsg(socket, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);

    if (got == 0 || (got < 0 && errno == ECONNRESET))
        return error_set(err, ERR_DISCONNECTED, "the other end closed the connection");
    if (got < 0)
        return errno == EAGAIN || errno == EINTR ? 0 : error_set(err, ERR_SYSTEM, "recvmsg: %m");
    reader->received_bytes += (size_t)got;
    return take_descriptors(reader, &header, err);
}

int frame_read(struct frame_reader *reader, int socket, ProtobufCMessage **message, int *fd,
               struct error *err)
{
    uint32_t size;
    int rc;

    *message = NULL;
    *fd = -1;
    if (reader->received_bytes < FRAME_HEADER_BYTES) {
        rc = fill(reader, socket, reader->header + reader->received_bytes,
                  FRAME_HEADER_BYTES - reader->received_bytes, err);
        if (rc || reader->received_bytes < FRAME_HEADER_BYTES)
            return rc;
    }
    memcpy(&size, reader->header, sizeof size);
    size = le32toh(size);
    if (size == 0 || size > reader->limit_bytes)
        return error_set(err, ERR_PROTOCOL, "a frame of %u bytes: expected 1 to %u", size,
                         reader->limit_bytes);
    if (!reader->body)
        reader->body = malloc(size);
    if (!reader->body)
        return error_set(err, ERR_MEMORY, "no memory for a frame of %u bytes", size);

    size_t have = reader->received_bytes - FRAME_HEADER_BYTES;
    rc = fill(reader, socket, reader->body + have, size - have, err);
    if (rc || reader->received_bytes < FRAME_HEADER_BYTES + size)
        return rc;

    *message = protobuf_c_message_unpack(reader->type, NULL, size, reader->body);
    if (!*message)
        return error_set(err, ERR_PROTOCOL, "a frame that is not a valid %s", reader->type->name);
    *fd = reader->fd;
    reader->fd = -1;
    frame_reader_clear(reader);
    return 0;
}

int frame_wait(int fd, short event, uint64_t deadline_ns, struct error *err)
{
    for (;;) {
        uint64_t ms = clock_ms_until(deadline_ns);
        int ready = poll(&(struct pollfd){fd, event, 0}, 1, ms > INT_MAX ? INT_MAX : (int)ms);

        if (ready > 0)
            return 0;
        if (ready < 0 && errno != EINTR)
            return error_set(err, ERR_SYSTEM, "poll: %m");
        if (ms == 0)
            return error_set(err, ERR_TIMEOUT, "the other end did not respond in time");
    }
}

int frame_receive(struct frame_reader *reader, int socket, uint64_t deadline_ns,
                  ProtobufCMessage **message, int *fd, struct error *err)
{
    uint64_t sleep_from_ns = clock_now_ns() + reader->spin_ns;
    int rc = 0;

    *message = NULL;
    *fd = -1;
    if (sleep_from_ns > deadline_ns)
        sleep_from_ns = deadline_ns;
    while (!rc && !*message) {
        if (clock_now_ns() < sleep_from_ns)
            sched_yield();
        else
            rc = frame_wait(socket, POLLIN, deadline_ns, err);
        if (!rc)
            rc = frame_read(reader, socket, message, fd, err);
    }
    return rc;
}

void frame_free(void *message)
{
    protobuf_c_message_free_unpacked(message, NULL);
}

uint8_t *frame_pack(const ProtobufCMessage *message, size_t *size)
{
    size_t body_bytes = protobuf_c_message_get_packed_size(message);
    uint32_t header = htole32((uint32_t)body_bytes);
    uint8_t *frame = malloc(FRAME_HEADER_BYTES + body_bytes);

    if (!frame)
        return NULL;
    memcpy(frame, &header, FRAME_HEADER_BYTES);
    *size = FRAME_HEADER_BYTES + protobuf_c_message_pack(message, frame + FRAME_HEADER_BYTES);
    return frame;
}

ssize_t frame_write(int socket, const uint8_t *data, size_t size, int fd, struct error *err)
{
    union descriptor_space space = {.bytes = {0}};
    struct msghdr header = {.msg_iov = &(struct iovec){(void *)data, size}, .msg_iovlen = 1};

    if (fd >= 0) {
        header.msg_control = &space;
        header.msg_controllen = CMSG_SPACE(sizeof fd);
        space.header.cmsg_level = SOL_SOCKET;
        space.header.cmsg_type = SCM_RIGHTS;
        space.header.cmsg_len = CMSG_LEN(sizeof fd);
        memcpy(space.bytes + CMSG_LEN(0), &fd, sizeof fd);
    }

    ssize_t sent = sendmsg(socket, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent >= 0)
        return sent;
    if (errno == EPIPE || errno == ECONNRESET)
        return error_set(err, ERR_DISCONNECTED, "the other end closed the connection");
    if (errno == ETOOMANYREFS)
        return error_set(
            err, ERR_LIMIT,
            "the sender's user has more descriptors unread in sockets than RLIMIT_NOFILE allows");
    return errno == EAGAIN || errno == EINTR ? 0 : error_set(err, ERR_SYSTEM, "sendmsg: %m");
}

int frame_send(int socket, const ProtobufCMessage *message, int fd, uint64_t deadline_ns,
               struct error *err)
{
    size_t size, done = 0;
    uint8_t *frame = frame_pack(message, &size);
    int rc = 0;

    if (!frame)
        return error_set(err, ERR_MEMORY, "no memory for a frame");
    while (!rc && done < size) {
        ssize_t sent = frame_write(socket, frame + done, size - done, done ? -1 : fd, err);
        if (sent > 0)
            done += (size_t)sent;
        else
            rc = sent ? (int)sent : frame_wait(socket, POLLOUT, deadline_ns, err);
    }
    free(frame);
    if (rc == ERR_TIMEOUT && done)
        return error_set(err, ERR_PROTOCOL,
                         "the other end stopped reading in the middle of a frame");
    return rc;
}
