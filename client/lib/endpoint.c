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

int dial_aim(struct dial_target *target, const char *path, struct error *err)
{
    char absolute[PATH_MAX];

    *target = (struct dial_target){0};
    if (!path)
        path = socket_path_from_environment();
    if (!path)
        return 0;

    /* A chdir must not send a reconnection elsewhere. A path that then would not fit stays as is.
     */
    if (*path && *path != '/' && getcwd(absolute, sizeof absolute)) {
        text_append(absolute, sizeof absolute, "/%s", path);
        if (!socket_path_address(absolute, &target->address, err))
            return 0;
    }
    return socket_path_address(path, &target->address, err);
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

static int connect_target(const struct dial_target *target, int socket, uint64_t deadline_ns,
                          struct error *err)
{
    int rc = target->check_folder ? socket_path_check_folder(target->address.sun_path, err) : 0;

    if (rc)
        return error_set(err, rc == ERR_PERMISSION ? rc : ERR_NO_DAEMON, "%s", err->message);
    return connect_by(socket, &target->address, deadline_ns, err);
}

static int connect_known(const struct dial_target *target, int socket, uint64_t deadline_ns,
                         struct error *err)
{
    int rc = connect_target(target, socket, deadline_ns, err);

    if (!rc)
        return 0;
    return error_set(err, rc, "cannot reach the daemon: tried %s (%s)", target->address.sun_path,
                     err->message);
}

static int search(struct dial_target *target, int socket, uint64_t deadline_ns, struct error *err)
{
    char own[PATH_MAX], tried[ERROR_MESSAGE_BYTES] = "";
    const char *paths[] = {own, SOCKET_PATH_SYSTEM};
    bool in_tmp = socket_path_of_user(own, sizeof own);
    int code = ERR_NO_DAEMON;

    for (size_t i = 0; i < sizeof paths / sizeof *paths && code != ERR_TIMEOUT; i++) {
        struct dial_target place = {.check_folder = paths[i] == own && in_tmp};
        int rc = socket_path_address(paths[i], &place.address, err);

        if (!rc)
            rc = connect_target(&place, socket, deadline_ns, err);
        if (!rc || rc == ERR_TIMEOUT)
            *target = place;
        if (!rc)
            return 0;
        text_append(tried, sizeof tried, "%s%s (%s)", i ? " and " : "", paths[i], err->message);
        /* Either means that a daemon is there, which says more than another place being empty. */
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

static int greet(int socket, uint64_t deadline_ns, Ovd__Reply **reply, struct error *err)
{
    struct frame_reader reader;
    ProtobufCMessage *message;
    int fd;

    /* A daemon that turns the client away at once has still left its reason to be read. */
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

int dial_daemon(struct dial_target *target, int socket, uint64_t deadline_ns, Ovd__Reply **welcome,
                struct error *err)
{
    int rc = target->address.sun_path[0] ? connect_known(target, socket, deadline_ns, err)
                                         : search(target, socket, deadline_ns, err);

    *welcome = NULL;
    if (rc)
        return rc;
    rc = greet(socket, deadline_ns, welcome, err);
    if (!rc)
        return 0;
    frame_free(*welcome);
    *welcome = NULL;
    return error_set(err, rc, "no handshake with the daemon at %s: %s", target->address.sun_path,
                     err->message);
}

int dial_knock(const struct dial_target *target)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    struct error ignored;

    if (fd < 0)
        return ERR_SYSTEM;
    if (connect(fd, (const struct sockaddr *)&target->address, sizeof target->address)) {
        int code = errno == EAGAIN ? ERR_TIMEOUT : ERR_NO_DAEMON;
        close(fd);
        return code;
    }
    /* If this fails the socket has ended, which makes it readable too. */
    frame_send(fd, &HELLO.base, -1, 0, &ignored);
    return fd;
}
