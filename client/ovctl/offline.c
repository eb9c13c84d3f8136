#include "client/ovctl/offline.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/units.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/remote.h"
#include "proto/frame.h"

#define CHILD_SOCKET 3

static int spawn(int socket, pid_t *pid, struct error *err)
{
    char *program = file_beside_program("ovd");
    char *argv[] = {program, "--role", "offline", NULL};
    posix_spawn_file_actions_t actions;

    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, socket, CHILD_SOCKET);
    /* What an override's planner prints must not end up in the answer. */
    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    errno = posix_spawn(pid, program, &actions, NULL, argv, environ);

    int rc = errno ? error_set(err, ERR_SYSTEM, "cannot start %s: %m", program) : 0;
    posix_spawn_file_actions_destroy(&actions);
    free(program);
    return rc;
}

static int exchange(int socket, const Ovd__OfflineRequest *request, int sent_fd, int timeout_ms,
                    ProtobufCMessage **reply, struct error *err)
{
    uint64_t deadline_ns = clock_after_ms((uint64_t)timeout_ms);
    char limit[UNITS_TEXT_BYTES];
    struct frame_reader reader;
    int fd = -1;

    frame_reader_init(&reader, &ovd__offline_reply__descriptor, FRAME_REPLY_LIMIT_BYTES);
    int rc = frame_send(socket, &request->base, sent_fd, deadline_ns, err);
    if (!rc)
        rc = frame_receive(&reader, socket, deadline_ns, reply, &fd, err);
    frame_reader_clear(&reader);
    if (fd >= 0)
        close(fd);
    if (rc == ERR_TIMEOUT)
        return error_set(err, rc, "no answer within %s",
                         units_format_duration((uint64_t)timeout_ms, limit));
    return rc ? error_set(err, ERR_SYSTEM, "`ovd --role offline` failed: %s", err->message) : 0;
}

static int unwrap(const Ovd__OfflineReply *reply, const char *body, json_t **answer,
                  struct error *err)
{
    if (reply->body_case != OVD__OFFLINE_REPLY__BODY_ERROR)
        return remote_unwrap(&reply->base, body, answer, err);

    int code = reply->error->code > 0 ? -(int)reply->error->code : ERR_PROTOCOL;
    return error_set(err, code, "%s", reply->error->message);
}

static int start(struct offline *offline, const struct cli *cli, struct error *err)
{
    int sockets[2];

    *offline = (struct offline){cli, .socket = -1, .folders = cli->folders,
                                .folder_count = cli->folder_count};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets))
        return error_set(err, ERR_SYSTEM, "socketpair: %m");

    int rc = spawn(sockets[1], &offline->pid, err);
    close(sockets[1]);
    offline->socket = sockets[0];
    if (rc)
        offline->pid = 0;
    return rc;
}

int offline_open_like_daemon(struct offline *offline, const struct cli *cli, struct error *err)
{
    struct cli impatient = *cli;
    struct error no_daemon;
    json_t *override;
    size_t i;
    int rc = start(offline, cli, err);

    impatient.timeout_ms = REMOTE_QUICK_ANSWER_MS;
    if (rc || cli->folder_count || remote_list_overrides(&impatient, &offline->listing, &no_daemon))
        return rc;

    const json_t *overrides = json_object_get(offline->listing, "overrides");
    offline->folders = alloc_zeroed(json_array_size(overrides), sizeof *offline->folders);
    json_array_foreach (overrides, i, override) {
        const char *path = member_string(override, "path", "");
        /* The daemon has its own copy, so the folder may be gone, or closed to this user. */
        if (!member_is_true(override, "shipped") && access(path, R_OK | X_OK) == 0)
            offline->folders[offline->folder_count++] = (char *)path;
    }
    return 0;
}

int offline_call(struct offline *offline, Ovd__OfflineRequest *request, int fd, const char *body,
                 json_t **answer, struct error *err)
{
    ProtobufCMessage *reply = NULL;

    if (offline->cli->options[OPTION_STATE])
        request->state = cli_text(offline->cli, OPTION_STATE);
    request->override_folders = offline->folders;
    request->n_override_folders = offline->folder_count;

    int rc = exchange(offline->socket, request, fd, offline->cli->timeout_ms, &reply, err);
    offline->is_stuck = rc != 0;
    if (!rc)
        rc = unwrap((Ovd__OfflineReply *)reply, body, answer, err);
    frame_free(reply);
    return rc;
}

void offline_close(struct offline *offline)
{
    /* A child that has answered cleans up and exits when its socket closes. */
    if (offline->socket >= 0)
        close(offline->socket);
    if (offline->pid && offline->is_stuck)
        kill(offline->pid, SIGKILL);
    if (offline->pid)
        waitpid(offline->pid, NULL, 0);
    if (offline->folders != offline->cli->folders)
        free(offline->folders);
    json_decref(offline->listing);
}

/* Opens a process with `open_process`, has it answer one request, and closes it. */
static int ask_once(int (*open_process)(struct offline *, const struct cli *, struct error *),
                    const struct cli *cli, Ovd__OfflineRequest *request, const char *body,
                    json_t **answer, struct error *err)
{
    struct offline offline;
    int rc = open_process(&offline, cli, err);

    if (!rc)
        rc = offline_call(&offline, request, -1, body, answer, err);
    offline_close(&offline);
    return rc;
}

int offline_ask(const struct cli *cli, Ovd__OfflineRequest *request, const char *body,
                json_t **answer, struct error *err)
{
    return ask_once(start, cli, request, body, answer, err);
}

int offline_ask_like_daemon(const struct cli *cli, Ovd__OfflineRequest *request, const char *body,
                            json_t **answer, struct error *err)
{
    return ask_once(offline_open_like_daemon, cli, request, body, answer, err);
}
