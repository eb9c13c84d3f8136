#include "daemon/store/store_child.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"
#include "daemon/common/role_fds.h"

/* The wait is a count of short timeouts, so that a long spell in a frozen cgroup counts as one. */
#define TIMEOUT_US 500000
#define MAX_TIMEOUTS 240
#define MAX_ATTEMPTS 3
#define IDLE_MS 1000

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct store_channel channel;
static unsigned users; /* used only on the loop's thread */
static pid_t pid;      /* 0 while there is no child */
static uint64_t idle_at_ns;
/*
 * A socket pair and the lifeline pipe. They stay open after a child exits, so that the next one can
 * start even if the process has run out of descriptors.
 */
static int descriptors[4] = {-1, -1, -1, -1};
static bool timed_out;

static bool keep_waiting(unsigned timeouts)
{
    siginfo_t stopped = {0};

    waitid(P_PID, (id_t)pid, &stopped, WSTOPPED | WNOHANG);
    timed_out = timeouts >= MAX_TIMEOUTS;
    return !stopped.si_pid && !timed_out;
}

static int spawn(int socket, int lifeline_end)
{
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;

    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, socket, ROLE_SOCKET_FD);
    posix_spawn_file_actions_adddup2(&actions, lifeline_end, ROLE_LIFELINE_FD);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    int rc = posix_spawn(&pid, "/proc/self/exe", &actions, &attributes,
                         (char *[]){"ovd", "--role", "store", NULL}, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return rc;
}

static void close_descriptors(void)
{
    for (size_t i = 0; i < ARRAY_COUNT(descriptors); i++) {
        if (descriptors[i] >= 0)
            close(descriptors[i]);
        descriptors[i] = -1;
    }
}

static int start_child(struct error *err)
{
    struct timeval timeout = {.tv_usec = TIMEOUT_US};
    int *sockets = descriptors, *lifeline = descriptors + 2;

    close_descriptors();
    errno =
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) || pipe2(lifeline, O_CLOEXEC)
            ? errno
            : spawn(sockets[1], lifeline[0]);
    if (errno) {
        pid = 0;
        return error_set(err, ERR_SYSTEM, "cannot start the store's process: %m");
    }
    /* Close the child's end of the socket, but keep its descriptor number reserved. */
    dup3(lifeline[0], sockets[1], O_CLOEXEC);
    setsockopt(sockets[0], SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    setsockopt(sockets[0], SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    channel.socket = sockets[0];
    channel.keep_waiting = keep_waiting;
    channel.failed = timed_out = false;
    return 0;
}

/* Returns the child's wait status. If the child was already dying, that is the original cause. */
static int kill_child(void)
{
    int status = 0;

    kill(pid, SIGKILL);
    while (waitpid(pid, &status, 0) < 0 && errno == EINTR)
        continue;
    pid = 0;
    return status;
}

static int explain_exit(int status, struct error *err)
{
    int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;

    if (signal == SIGBUS)
        return error_set(err, DATABASE_DAMAGED, "it is cut short, or a page cannot be read");
    if (signal == SIGVTALRM)
        return error_set(err, DATABASE_DAMAGED, "it sends LMDB round in a loop");
    if (signal == SIGSEGV || signal == SIGABRT || signal == SIGFPE)
        return error_set(err, DATABASE_DAMAGED, "it crashes LMDB, with signal %d", signal);
    if (timed_out)
        return error_set(err, ERR_TIMEOUT, "the disk is not responding");
    if (signal)
        return error_set(err, ERR_DISCONNECTED, "the store's process died of signal %d", signal);
    return error_set(err, ERR_DISCONNECTED, "the store's process exited with status %d",
                     WEXITSTATUS(status));
}

static int call_once(const struct store_request *request, struct record_list given,
                     struct table *found, struct database_state *state, struct error *err)
{
    struct store_reply reply;

    if (!pid && start_child(err))
        return err->code;
    store_channel_send(&channel, request, sizeof *request);
    for (size_t i = 0; i < given.count; i++) {
        const struct record *record = given.records[i];
        store_channel_send_record(&channel, record->id, record->is_removal, record->packed,
                                  record->size);
    }
    store_channel_end_records(&channel);
    store_channel_receive_records(&channel, found);
    store_channel_receive(&channel, &reply, sizeof reply);
    if (channel.failed || reply.result.code > 0)
        return explain_exit(kill_child(), err);
    *state = reply.database;
    if (!reply.result.code)
        return 0;
    /* A failed write to a damaged database may have corrupted the child's memory. */
    if (request->task == STORE_TASK_WRITE && reply.result.code != DATABASE_NO_ROOM)
        kill_child();
    return error_set(err, reply.result.code, "%.*s", ERROR_MESSAGE_BYTES - 1, reply.result.message);
}

int store_child_call(const struct store_request *request, struct record_list given,
                     struct table *found, struct database_state *state, struct error *err)
{
    int rc = ERR_DISCONNECTED;

    pthread_mutex_lock(&mutex);
    /* Retry if someone killed the child. Every task is safe to repeat. */
    for (int i = 0; rc == ERR_DISCONNECTED && i < MAX_ATTEMPTS; i++) {
        struct table received = {0};

        rc = call_once(request, given, &received, state, err);
        if (!rc && found)
            *found = received;
        else
            table_clear(&received);
    }
    idle_at_ns = clock_after_ms(IDLE_MS);
    pthread_mutex_unlock(&mutex);
    return rc;
}

void store_child_end_if_idle(void)
{
    if (pthread_mutex_trylock(&mutex))
        return;
    if (pid && clock_now_ns() >= idle_at_ns)
        kill_child();
    pthread_mutex_unlock(&mutex);
}

void store_child_retain(void)
{
    users++;
}

void store_child_release(void)
{
    if (--users)
        return;
    if (pid)
        kill_child();
    close_descriptors();
}
