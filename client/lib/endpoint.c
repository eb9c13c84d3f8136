#include "client/lib/endpoint.h"

#include <errno.h>
#include <limits.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "client/lib/reply.h"
#include "proto/frame.h"
#include "proto/socket_path.h"

int endpoint_init(struct endpoint *endpoint, const char *path, struct error *err)
{
    char absolute[PATH_MAX];

    *endpoint = (struct endpoint){0};
    if (!path)
        path = socket_path_from_environment();
    if (!path)
        return 0;

    /*
     * Make the path absolute, so that a later chdir cannot change where the client reconnects. If
     * that is too long for a socket address, keep it relative.
     */
    if (*path && *path != '/' && getcwd(absolute, sizeof absolute)) {
        text_append(absolute, sizeof absolute, "/%s", path);
        if (!socket_path_address(absolute, &endpoint->address, err))
            return 0;
    }
    return socket_path_address(path, &endpoint->address, err);
}

/* A Unix socket cannot be polled for room in the backlog, but SO_SNDTIMEO bounds the wait. */
static int connect_by(int socket, const struct sockaddr_un *address, uint64_t deadline_ns,
                      struct error *err)
{
    for (uint64_t ms; (ms = clock_ms_until(deadline_ns));) {
        struct timeval limit = {(time_t)(ms / 1000), (suseconds_t)(ms % 1000 * 1000)};

        if (setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit))
            return error_set(err, ERR_SYSTEM, "setsockopt: %m");
        if (!connect(socket, (const struct sockaddr *)address, sizeof *address))
            return 0;
        if (errno == EACCES || errno == EPERM)
            return error_set(err, ERR_PERMISSION, "%m");
        if (errno != EINTR && errno != EAGAIN)
            return error_set(err, ERR_NO_DAEMON, "%m");
    }
    return error_set(err, ERR_TIMEOUT, "no connection was accepted in time");
}

static int try_connect(const struct endpoint *endpoint, int socket, uint64_t deadline_ns,
                       struct error *err)
{
    int rc = endpoint->check_folder ? socket_path_check_folder(endpoint->address.sun_path, err) : 0;

    if (rc)
        return error_set(err, rc == ERR_PERMISSION ? rc : ERR_NO_DAEMON, "%s", err->message);
    return connect_by(socket, &endpoint->address, deadline_ns, err);
}

static int connect_known(const struct endpoint *endpoint, int socket, uint64_t deadline_ns,
                         struct error *err)
{
    int rc = try_connect(endpoint, socket, deadline_ns, err);

    if (!rc)
        return 0;
    return error_set(err, rc, "cannot reach the daemon: tried %s (%s)", endpoint->address.sun_path,
                     err->message);
}

static int search(struct endpoint *endpoint, int socket, uint64_t deadline_ns, struct error *err)
{
    char own[PATH_MAX], tried[ERROR_MESSAGE_BYTES] = "";
    const char *paths[] = {own, SOCKET_PATH_SYSTEM};
    bool in_tmp = socket_path_of_user(own, sizeof own);
    int code = ERR_NO_DAEMON;

    for (size_t i = 0; i < sizeof paths / sizeof *paths && code != ERR_TIMEOUT; i++) {
        struct endpoint place = {.check_folder = paths[i] == own && in_tmp};
        int rc = socket_path_address(paths[i], &place.address, err);

        if (!rc)
            rc = try_connect(&place, socket, deadline_ns, err);
        if (!rc || rc == ERR_TIMEOUT)
            *endpoint = place;
        if (!rc)
            return 0;
        text_append(tried, sizeof tried, "%s%s (%s)", i ? " and " : "", paths[i], err->message);
        /* These two errors show that a daemon exists, so they win over ERR_NO_DAEMON. */
        if (rc == ERR_PERMISSION || rc == ERR_TIMEOUT)
            code = rc;
    }
    return error_set(err, code, "cannot reach a daemon: tried %s", tried);
}

static const Ovd__Request HELLO = {
    PROTOBUF_C_MESSAGE_INIT(&ovd__request__descriptor),
    .id = 1,
    .body_case = OVD__REQUEST__BODY_HELLO,
    .hello = &(Ovd__Hello){PROTOBUF_C_MESSAGE_INIT(&ovd__hello__descriptor),
                           .version = WIRE_VERSION, .watch = true},
};

static int handshake(int socket, uint64_t deadline_ns, Ovd__Reply **reply, struct error *err)
{
    struct frame_reader reader;
    ProtobufCMessage *message;
    int fd;

    /* A daemon that refuses the client may close before the hello is sent. Read its reason. */
    int rc = frame_send(socket, &HELLO.base, -1, deadline_ns, err);
    if (rc && rc != ERR_DISCONNECTED)
        return rc;
    frame_reader_init(&reader, &ovd__reply__descriptor, FRAME_REPLY_LIMIT_BYTES);
    rc = frame_receive(&reader, socket, deadline_ns, &message, &fd, err);
    frame_reader_clear(&reader);
    if (rc)
        return rc;
    if (fd >= 0)
        close(fd);

    *reply = (Ovd__Reply *)message;
    rc = reply_check(*reply, &HELLO, err);
    if (!rc && (*reply)->welcome->version != WIRE_VERSION)
        rc = error_set(err, ERR_VERSION, "it speaks protocol version %u: expected %d",
                       (*reply)->welcome->version, WIRE_VERSION);
    return rc;
}

int endpoint_connect(struct endpoint *endpoint, int socket, uint64_t deadline_ns,
                     Ovd__Reply **welcome, struct error *err)
{
    int rc = endpoint->address.sun_path[0] ? connect_known(endpoint, socket, deadline_ns, err)
                                           : search(endpoint, socket, deadline_ns, err);

    *welcome = NULL;
    if (rc)
        return rc;
    rc = handshake(socket, deadline_ns, welcome, err);
    if (!rc)
        return 0;
    frame_free(*welcome);
    *welcome = NULL;
    return error_set(err, rc, "no handshake with the daemon at %s: %s", endpoint->address.sun_path,
                     err->message);
}

int endpoint_probe(const struct endpoint *endpoint)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    struct error ignored;

    if (fd < 0)
        return ERR_SYSTEM;
    if (connect(fd, (const struct sockaddr *)&endpoint->address, sizeof endpoint->address)) {
        int code = errno == EAGAIN ? ERR_TIMEOUT : ERR_NO_DAEMON;
        close(fd);
        return code;
    }
    /* A failure means that the daemon has closed the socket, which also makes it readable. */
    frame_send(fd, &HELLO.base, -1, 0, &ignored);
    return fd;
}
