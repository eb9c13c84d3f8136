#include "daemon/monitor/client_exit.h"

#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "daemon/monitor/exit_cause.h"
#include "daemon/monitor/fault_report.h"
#include "daemon/monitor/isolated_calls.h"
#include "daemon/monitor/ledger_counts.h"

/*
 * A cause of death may be known only once the parent has reaped the process. These bound how long
 * the daemon waits for that, and for how many clients, since each takes a descriptor.
 */
#define REAP_TIMEOUT_MS 10000
#define MAX_PENDING 16
#define RETRY_MS 20

struct death {
    LIST_ENTRY(death) link;
    struct reporter reporter;
    uint64_t serial, deadline_ns;
    int pidfd;
    struct ledger_record *running;
    size_t count;
};

static void conclude(struct monitor *monitor, struct death *death, enum exit_cause cause)
{
    /*
     * A live process has closed its socket in mid-kernel. If it has a fault file, it has called
     * exec, and is cleared. A client with no fault file does this on purpose, to be reported.
     */
    bool cleared =
        cause == EXIT_CAUSE_OTHER ||
        (cause == EXIT_CAUSE_ALIVE && fault_files_has(&monitor->fault_files, death->serial));

    for (size_t i = 0; !cleared && i < death->count; i++)
        fault_report_add(monitor->dispatcher, &death->reporter, &death->running[i],
                         FAULT_REPORT_DIED);
    fault_files_remove(&monitor->fault_files, death->serial);
    if (death->pidfd >= 0)
        close(death->pidfd);
    free(death->running);
    free(death);
}

void client_exit_settle(struct monitor *monitor)
{
    for (struct death *death = LIST_FIRST(&monitor->deaths), *next; death; death = next) {
        enum exit_cause cause = exit_cause_of(death->reporter.pid, death->pidfd);

        next = LIST_NEXT(death, link);
        if (cause == EXIT_CAUSE_PENDING && !monitor->server->stopping &&
            clock_now_ns() < death->deadline_ns)
            continue;
        LIST_REMOVE(death, link);
        if (!--monitor->death_count)
            uv_timer_stop(&monitor->death_timer);
        conclude(monitor, death, cause);
    }
}

static void on_retry(uv_timer_t *timer)
{
    client_exit_settle(timer->data);
}

/* For a client whose socket closed with its token still in the ledger: it did not leave cleanly. */
static void add_death(struct client *client, const struct ledger_snapshot *snapshot)
{
    struct monitor *monitor = monitor_of(client);
    struct death *death = alloc_zeroed(1, sizeof *death);
    enum exit_cause cause = EXIT_CAUSE_OTHER;

    *death = (struct death){.reporter = fault_report_reporter(client),
                            .serial = client->serial,
                            .deadline_ns = clock_after_ms(REAP_TIMEOUT_MS),
                            .pidfd = -1};
    for (size_t i = 0; i < snapshot->count; i++) {
        if (snapshot->list[i].running && !snapshot->list[i].fault) {
            death->running = alloc_resize(death->running, death->count + 1, sizeof *death->running);
            death->running[death->count++] = snapshot->list[i];
        }
    }
    if (death->count) {
        death->pidfd = exit_cause_open(client->socket.fd);
        cause = exit_cause_of(client->peer.pid, death->pidfd);
    }
    if (cause != EXIT_CAUSE_PENDING || monitor->death_count == MAX_PENDING) {
        conclude(monitor, death, cause);
        return;
    }
    LIST_INSERT_HEAD(&monitor->deaths, death, link);
    if (!monitor->death_count++)
        uv_timer_start(&monitor->death_timer, on_retry, RETRY_MS, RETRY_MS);
}

/* A process that dies closes both directions. One that has only shut down writing is alive. */
static bool has_closed(const struct client *client)
{
    struct pollfd socket = {client->socket.fd};

    return poll(&socket, 1, 0) > 0 && socket.revents & POLLHUP;
}

void client_exit_collect(struct client *client)
{
    if (client->ledger < 0)
        return;

    /*
     * Check the socket before reading the token. A live client may clear its token and then close
     * at any moment, and in the other order that would look like a death.
     */
    bool closed = has_closed(client);
    struct ledger_snapshot snapshot = ledger_snapshot_read(client->ledger);
    struct reporter reporter = fault_report_reporter(client);

    isolated_calls_finish(client, &snapshot);
    for (size_t i = 0; i < snapshot.count; i++) {
        if (snapshot.list[i].fault)
            fault_report_add(client->server->dispatcher, &reporter, &snapshot.list[i], "");
    }
    if (closed && snapshot.token == client->token)
        add_death(client, &snapshot);
    else
        fault_files_release(&monitor_of(client)->fault_files, client->serial);
    ledger_counts_add(client, &snapshot);
    free(snapshot.list);
    close(client->ledger);
    client->ledger = -1;
}

void client_exit_collect_all(struct server *server)
{
    struct pollfd sockets[DESCRIPTORS_MAX_CLIENTS];
    struct client *clients[DESCRIPTORS_MAX_CLIENTS], *client;
    nfds_t count = 0;

    client_exit_settle(server->context);
    LIST_FOREACH (client, &server->clients, link) {
        if (client->ledger >= 0 && count < DESCRIPTORS_MAX_CLIENTS) {
            sockets[count] = (struct pollfd){client->socket.fd, POLLRDHUP};
            clients[count++] = client;
        }
    }
    if (!count || poll(sockets, count, 0) <= 0)
        return;
    for (nfds_t i = 0; i < count; i++) {
        if (sockets[i].revents & (POLLRDHUP | POLLHUP))
            client_exit_collect(clients[i]);
    }
}

void client_exit_start(struct monitor *monitor)
{
    uv_timer_init(monitor->dispatcher->loop, &monitor->death_timer);
    monitor->death_timer.data = monitor;
}
