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

static int exchange(int socket, const Ovd__OfflineRequest *request, int timeout_ms,
                    ProtobufCMessage **reply, struct error *err)
{
    uint64_t deadline_ns = clock_after_ms((uint64_t)timeout_ms);
    char limit[UNITS_TEXT_BYTES];
    struct frame_reader reader;
    int fd = -1;

    frame_reader_init(&reader, &ovd__offline_reply__descriptor, FRAME_REPLY_LIMIT_BYTES);
    int rc = frame_send(socket, &request->base, -1, deadline_ns, err);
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

int offline_ask(const struct cli *cli, Ovd__OfflineRequest *request, const char *body,
                json_t **answer, struct error *err)
{
    ProtobufCMessage *reply = NULL;
    int sockets[2];
    pid_t pid = 0;

    if (cli->options[OPTION_STATE])
        request->state = cli_text(cli, OPTION_STATE);
    request->override_folders = cli->folders;
    request->n_override_folders = cli->folder_count;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets))
        return error_set(err, ERR_SYSTEM, "socketpair: %m");

    int rc = spawn(sockets[1], &pid, err);
    close(sockets[1]);
    if (rc) {
        close(sockets[0]);
        return rc;
    }
    rc = exchange(sockets[0], request, cli->timeout_ms, &reply, err);
    /* A child that has answered cleans up and exits when its socket closes. */
    close(sockets[0]);
    if (rc)
        kill(pid, SIGKILL);
    waitpid(pid, NULL, 0);
    if (!rc)
        rc = unwrap((Ovd__OfflineReply *)reply, body, answer, err);
    frame_free(reply);
    return rc;
}

int offline_ask_like_daemon(const struct cli *cli, Ovd__OfflineRequest *request, const char *body,
                            json_t **answer, struct error *err)
{
    struct cli adjusted = *cli;
    json_t *listing = NULL, *override;
    size_t i;

    adjusted.timeout_ms = REMOTE_QUICK_ANSWER_MS;
    if (cli->folder_count || remote_list_overrides(&adjusted, &listing, err))
        return offline_ask(cli, request, body, answer, err);

    const json_t *overrides = json_object_get(listing, "overrides");
    adjusted.timeout_ms = cli->timeout_ms;
    adjusted.folders = alloc_zeroed(json_array_size(overrides), sizeof *adjusted.folders);
    json_array_foreach (overrides, i, override) {
        const char *path = member_string(override, "path", "");
        /* The daemon has its own copy, so the folder may be gone, or closed to this user. */
        if (!member_is_true(override, "shipped") && access(path, R_OK | X_OK) == 0)
            adjusted.folders[adjusted.folder_count++] = (char *)path;
    }

    int rc = offline_ask(&adjusted, request, body, answer, err);
    free(adjusted.folders);
    json_decref(listing);
    return rc;
}
