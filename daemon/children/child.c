#include "daemon/children/child.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/clock.h"
#include "daemon/children/channel.h"
#include "daemon/children/descriptors.h"
#include "daemon/common/role_fds.h"

/* A timer this late means that the supervisor was frozen. A cgroup freeze sends no signal. */
#define STALL_MS 500
#define LOADER_FAILED 127

struct child {
    LIST_ENTRY(child) link;
    uv_process_t process;
    uv_timer_t timer;
    struct channel *channel;
    int socket;
    int lifeline; /* a pipe's write end: once it closes, the kernel kills the child's group */
    const struct child_events *events;
    void *owner;
    uint64_t allowed_ms, due_ns;
    unsigned continued_before; /* `continued`, when the deadline was set */
    bool excused; /* it may have been frozen, and has had its one extension of this deadline */
    bool killed, has_replied;
    bool is_executor;     /* so it does not count against the share of descriptors */
    struct child_end end; /* set when the supervisor kills it, else from the exit status */
};

static LIST_HEAD(, child) children;
static bool shutting_down;
static atomic_uint continued; /* counts SIGCONT, which may come to any thread */

/* A plain handler: libuv would report the signal only after it has run the timers. */
static void on_continue(int number)
{
    (void)number;
    continued++;
}

static void kill_because(struct child *child, bool outside, const char *how)
{
    if (!child->killed) {
        child->end.outside = outside;
        snprintf(child->end.how, sizeof child->end.how, "%.*s", (int)sizeof child->end.how - 1,
                 how);
    }
    child->killed = true;
    /* Once the leader is reaped its pid may be reused, and closing `lifeline` kills the group. */
    if (uv_is_active((uv_handle_t *)&child->process))
        kill(-child->process.pid, SIGKILL);
}

void child_kill(struct child *child)
{
    uv_timer_stop(&child->timer);
    kill_because(child, false, "was killed by the supervisor");
}

void child_kill_all(void)
{
    struct child *child;

    shutting_down = true;
    LIST_FOREACH (child, &children, link)
        kill_because(child, true, "was ended by the daemon's shutdown");
}

bool child_any_alive(void)
{
    return !LIST_EMPTY(&children);
}

static bool reply_is_valid(const Ovd__ChildReply *reply)
{
    if (reply->verdict == OVD__CHILD_VERDICT__CHILD_DONE)
        return true;
    return reply->verdict > OVD__CHILD_VERDICT__CHILD_DONE &&
           reply->verdict <= OVD__CHILD_VERDICT__CHILD_OVER_MEMORY && reply->error &&
           reply->error->code > 0 && reply->error->code <= OVD__ERROR_CODE__ERROR_SYSTEM;
}

static void on_message(void *owner, const ProtobufCMessage *message, int fd)
{
    struct child *child = owner;
    const Ovd__ChildReply *reply = (const Ovd__ChildReply *)message;

    child->has_replied = true;
    if (!reply_is_valid(reply))
        kill_because(child, false, "sent a reply that makes no sense");
    if (!child->killed)
        child->events->reply(child->owner, reply, fd);
    else if (fd >= 0)
        close(fd);
}

static void on_channel_end(void *owner, const struct error *why)
{
    /* At end of file it is dying already, and its exit status will say why. */
    if (why->code != ERR_DISCONNECTED)
        kill_because(owner, why->code != ERR_PROTOCOL, "broke its channel to the supervisor");
}

/* `change` is WSTOPPED or WCONTINUED. Asking clears it. */
static bool has_had(const struct child *child, int change)
{
    siginfo_t info = {0};

    waitid(P_PID, (id_t)child->process.pid, &info, change | WNOHANG);
    return info.si_pid != 0;
}

static void on_timer(uv_timer_t *timer);

static void arm(struct child *child)
{
    child->due_ns = clock_after_ms(child->allowed_ms);
    child->continued_before = continued;
    uv_update_time(child->timer.loop);
    uv_timer_start(&child->timer, on_timer, child->allowed_ms, 0);
}

/* Whether the child may have been frozen, alone or with the supervisor. It then gets more time. */
static bool was_frozen(const struct child *child)
{
    return has_had(child, WCONTINUED) || continued != child->continued_before ||
           clock_now_ns() > child->due_ns + STALL_MS * NS_PER_MS;
}

static void on_timer(uv_timer_t *timer)
{
    struct child *child = timer->data;
    bool was_killed = child->killed;

    /* Timers run before the loop polls, so an answer that came in time may be waiting. */
    channel_drain(child->channel);
    if (uv_is_active((uv_handle_t *)timer) || child->killed != was_killed)
        return;
    if (!child->excused && was_frozen(child)) {
        child->excused = true;
        arm(child);
    } else if (!child->killed && has_had(child, WSTOPPED)) {
        kill_because(child, true, "was stopped from outside");
    } else {
        child->events->overdue(child->owner);
    }
}

void child_set_deadline(struct child *child, uint64_t ms)
{
    child->allowed_ms = ms;
    child->excused = false;
    arm(child);
}

static void on_timer_closed(uv_handle_t *timer)
{
    free(timer->data);
}

static void on_process_closed(uv_handle_t *process)
{
    struct child *child = process->data;

    uv_close((uv_handle_t *)&child->timer, on_timer_closed);
}

static void release(struct child *child)
{
    if (child->channel)
        channel_close(child->channel);
    close(child->socket);
    close(child->lifeline);
    uv_timer_stop(&child->timer);
    uv_close((uv_handle_t *)&child->process, on_process_closed);
}

/* Whether an operator or a resource limit ended the child, or a missing library did. */
static bool is_outside(const struct child *child, int status, int signal)
{
    return signal == SIGKILL || signal == SIGTERM || signal == SIGINT || signal == SIGHUP ||
           signal == SIGQUIT || signal == SIGXCPU ||
           (status == LOADER_FAILED && !child->has_replied);
}

static void describe_exit(struct child *child, int status, int signal)
{
    struct child_end *end = &child->end;

    end->outside = is_outside(child, status, signal);
    if (signal)
        snprintf(end->how, sizeof end->how, "died of signal %d (%s)", signal, strsignal(signal));
    else
        snprintf(end->how, sizeof end->how, "exited with status %d", status);
}

static void on_exit_of(uv_process_t *process, int64_t status, int signal)
{
    struct child *child = process->data;

    channel_drain(child->channel);
    if (!child->killed)
        describe_exit(child, (int)status, signal);
    LIST_REMOVE(child, link);
    release(child);
    child->events->ended(child->owner, &child->end);
}

static int spawn(uv_loop_t *loop, struct child *child, const char *role, int socket, int lifeline)
{
    uv_stdio_container_t descriptors[] = {
        {UV_IGNORE},
        {UV_INHERIT_FD, .data.fd = STDERR_FILENO},
        {UV_INHERIT_FD, .data.fd = STDERR_FILENO},
        [ROLE_SOCKET_FD] = {UV_INHERIT_FD, .data.fd = socket},
        [ROLE_LIFELINE_FD] = {UV_INHERIT_FD, .data.fd = lifeline},
    };
    /* /proc/self/exe is this very binary, even after an upgrade has replaced the file. */
    uv_process_options_t options = {
        .file = "/proc/self/exe",
        .args = (char *[]){"ovd", "--role", (char *)role, NULL},
        .flags = UV_PROCESS_DETACHED,
        .stdio = descriptors,
        .stdio_count = ARRAY_COUNT(descriptors),
        .exit_cb = on_exit_of,
    };
    int rc = uv_spawn(loop, &child->process, &options);

    child->process.data = child;
    return rc;
}

static int check_room(const char *role, struct error *err)
{
    struct descriptor_shares shares = descriptors_shares();
    const struct child *child;
    unsigned count = 0;

    LIST_FOREACH (child, &children, link)
        count += !child->is_executor;
    if (count < shares.children)
        return 0;
    return error_set(err, ERR_LIMIT,
                     "cannot start the %s: an RLIMIT_NOFILE of %u allows only %u children", role,
                     shares.limit, shares.children);
}

int child_start(uv_loop_t *loop, const char *role, const struct child_events *events, void *owner,
                struct child **started, struct error *err)
{
    static const struct channel_events CHANNEL = {
        &ovd__child_reply__descriptor, FRAME_REPLY_LIMIT_BYTES, on_message, on_channel_end};
    bool is_executor = strcmp(role, "executor") == 0;
    int sockets[2], lifeline[2];

    if (shutting_down)
        return error_set(err, ERR_SYSTEM, "the daemon is shutting down");
    if (!is_executor && check_room(role, err))
        return ERR_LIMIT;
    signal(SIGCONT, on_continue);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets))
        return error_set(err, ERR_SYSTEM, "cannot start the %s: %m", role);
    if (pipe2(lifeline, O_CLOEXEC)) {
        error_format(err, ERR_SYSTEM, "cannot start the %s: %m", role);
        close(sockets[0]);
        close(sockets[1]);
        return ERR_SYSTEM;
    }

    struct child *child = alloc_zeroed(1, sizeof *child);
    child->events = events;
    child->owner = owner;
    child->is_executor = is_executor;
    child->socket = sockets[0];
    child->lifeline = lifeline[1];
    uv_timer_init(loop, &child->timer);
    child->timer.data = child;
    int rc = spawn(loop, child, role, sockets[1], lifeline[0]);
    close(sockets[1]);
    close(lifeline[0]);
    if (!rc)
        child->channel = channel_open(loop, child->socket, &CHANNEL, child);
    if (!child->channel) {
        release(child);
        return error_set(err, ERR_SYSTEM, "cannot start the %s: %s", role,
                         uv_strerror(rc ? rc : UV_ENOMEM));
    }
    LIST_INSERT_HEAD(&children, child, link);
    *started = child;
    return 0;
}

int child_pid(const struct child *child)
{
    return child->process.pid;
}

void child_send(struct child *child, const Ovd__ChildRequest *request, int fd)
{
    channel_send(child->channel, &request->base, fd);
}

bool child_unpack(ProtobufCBinaryData bytes, void *object, size_t size)
{
    if (bytes.len == size)
        memcpy(object, bytes.data, size);
    return bytes.len == size;
}
