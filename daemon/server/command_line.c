#include "daemon/server/command_line.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/text.h"

#define READ_TIMEOUT_MS 200

/*
 * Reading /proc/PID/cmdline waits for a lock on the client's memory, which a GPU driver can hold
 * for long. So reads run on a thread, and only one at a time, to leave threads for the stores.
 */
struct reading {
    uv_work_t work;
    struct server *server;
    uint64_t serial;
    pid_t pid;
    char text[CLIENT_COMMAND_BYTES];
};

static void read_command(uv_work_t *work)
{
    struct reading *reading = (struct reading *)work;
    char path[32];

    snprintf(path, sizeof path, "/proc/%d/cmdline", reading->pid);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return;

    ssize_t size = read(fd, reading->text, sizeof reading->text - 1);
    close(fd);
    while (size > 0 && !reading->text[size - 1])
        size--;
    for (ssize_t i = 0; i < size; i++) {
        if (!reading->text[i])
            reading->text[i] = ' ';
    }
}

static void on_read(uv_work_t *work, int status)
{
    struct reading *reading = (struct reading *)work;
    struct server *server = reading->server;
    struct client *client;

    (void)status;
    LIST_FOREACH (client, &server->clients, link) {
        if (client->serial == reading->serial) {
            text_copy_clean(client->command, sizeof client->command, reading->text);
            client->has_command = true;
        }
    }
    free(reading);
    server->reading_command = false;
    command_line_read_missing(server);
}

void command_line_read_missing(struct server *server)
{
    const struct client *client, *oldest = NULL;

    if (server->reading_command)
        return;
    LIST_FOREACH (client, &server->clients, link) {
        if (!client->has_command)
            oldest = client;
    }
    if (!oldest)
        return;

    struct reading *reading = alloc_zeroed(1, sizeof *reading);
    *reading =
        (struct reading){.server = server, .serial = oldest->serial, .pid = oldest->peer.pid};
    server->reading_command = true;
    uv_queue_work(server->dispatcher->loop, &reading->work, read_command, on_read);
}

bool command_line_awaited(struct request *request, const struct client *client)
{
    uint64_t now_ns = clock_now_ns();

    if (client->has_command || !request->client->channel ||
        now_ns >= request_wait_limit_ns(request) ||
        now_ns >= request->started_ns + READ_TIMEOUT_MS * NS_PER_MS)
        return false;
    request_wait(request, now_ns);
    return true;
}
