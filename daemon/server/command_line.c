#include "daemon/server/command_line.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/text.h"

#define PATIENCE_MS 200

/*
 * A read waits for a lock on the client's memory, which a driver can hold for long. So it is done
 * on a thread, and one at a time, which leaves the other threads to the stores.
 */
struct reading {
    uv_work_t work;
    struct daemon *daemon;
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
    struct daemon *daemon = reading->daemon;
    struct client *client;

    (void)status;
    LIST_FOREACH (client, &daemon->clients, link) {
        if (client->serial == reading->serial) {
            text_copy_clean(client->command, sizeof client->command, reading->text);
            client->has_command = true;
        }
    }
    free(reading);
    daemon->reading_command = false;
    command_read_missing(daemon);
}

void command_read_missing(struct daemon *daemon)
{
    const struct client *client, *oldest = NULL;

    if (daemon->reading_command)
        return;
    LIST_FOREACH (client, &daemon->clients, link) {
        if (!client->has_command)
            oldest = client;
    }
    if (!oldest)
        return;

    struct reading *reading = alloc_zeroed(1, sizeof *reading);
    *reading =
        (struct reading){.daemon = daemon, .serial = oldest->serial, .pid = oldest->peer.pid};
    daemon->reading_command = true;
    uv_queue_work(daemon->dispatcher.loop, &reading->work, read_command, on_read);
}

bool command_awaited(struct request *request, const struct client *client)
{
    uint64_t now_ns = clock_now_ns();

    if (client->has_command || !request->client->channel ||
        now_ns >= request_last_call_ns(request) ||
        now_ns >= request->started_ns + PATIENCE_MS * NS_PER_MS)
        return false;
    request_wait(request, now_ns);
    return true;
}
