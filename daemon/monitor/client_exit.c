#include "daemon/monitor/client_exit.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "daemon/monitor/exit_cause.h"
#include "daemon/monitor/fault_report.h"
#include "daemon/monitor/ledger_snapshot.h"

/* How long, and for how many, the daemon waits for parents to reap them. Each has a descriptor. */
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

static void conclude(struct daemon *daemon, struct death *death, enum exit_cause cause)
{
    /* A client with a fault file that lives on has called exec. Others say so to be reported. */
    bool cleared = cause == EXIT_CAUSE_OTHER ||
                   (cause == EXIT_CAUSE_ALIVE && fault_files_has(daemon, death->serial));

    for (size_t i = 0; !cleared && i < death->count; i++)
        report_add(daemon, &death->reporter, &death->running[i], REPORT_DIED);
    fault_files_remove(daemon, death->serial);
    if (death->pidfd >= 0)
        close(death->pidfd);
    free(death->running);
    free(death);
}

void deaths_settle(struct daemon *daemon)
{
    struct deaths *deaths = &daemon->deaths;

    for (struct death *death = LIST_FIRST(&deaths->pending), *next; death; death = next) {
        enum exit_cause cause = exit_cause_of(death->reporter.pid, death->pidfd);

        next = LIST_NEXT(death, link);
        if (cause == EXIT_CAUSE_PENDING && !daemon->stopping && clock_now_ns() < death->deadline_ns)
            continue;
        LIST_REMOVE(death, link);
        if (!--deaths->count)
            uv_timer_stop(&deaths->timer);
        conclude(daemon, death, cause);
    }
}

static void on_retry(uv_timer_t *timer)
{
    deaths_settle(timer->data);
}

void deaths_add(struct client *client, const struct records *records)
{
    struct deaths *deaths = &client->daemon->deaths;
    struct death *death = alloc_zeroed(1, sizeof *death);
    enum exit_cause cause = EXIT_CAUSE_OTHER;

    *death = (struct death){.reporter = report_reporter(client),
                            .serial = client->serial,
                            .deadline_ns = clock_after_ms(REAP_TIMEOUT_MS),
                            .pidfd = -1};
    for (size_t i = 0; i < records->count; i++) {
        if (records->list[i].running && !records->list[i].fault) {
            death->running = alloc_resize(death->running, death->count + 1, sizeof *death->running);
            death->running[death->count++] = records->list[i];
        }
    }
    if (death->count) {
        death->pidfd = exit_cause_open(client->socket.fd);
        cause = exit_cause_of(client->peer.pid, death->pidfd);
    }
    if (cause != EXIT_CAUSE_PENDING || deaths->count == MAX_PENDING) {
        conclude(client->daemon, death, cause);
        return;
    }
    LIST_INSERT_HEAD(&deaths->pending, death, link);
    if (!deaths->count++)
        uv_timer_start(&deaths->timer, on_retry, RETRY_MS, RETRY_MS);
}

void deaths_start(struct daemon *daemon)
{
    uv_timer_init(daemon->dispatcher.loop, &daemon->deaths.timer);
    daemon->deaths.timer.data = daemon;
}
