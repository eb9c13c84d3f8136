/* What the daemon observes of its clients and of itself, for status, metrics and fault reports. */
#pragma once

#include "daemon/monitor/fault_files.h"
#include "daemon/server/client.h"
#include "daemon/store/activity.h"
#include "daemon/store/journal.h"

#define MONITOR_STORES 5

struct monitor {
    struct server *server; /* whose context is this monitor */
    struct dispatcher *dispatcher;
    int64_t started;
    uint64_t stall_timeout_ms;

    char *state_folder;
    char *scratch_folder;                 /* for compilers' temporary files */
    struct store *stores[MONITOR_STORES]; /* every open store, the dispatcher's too */
    struct journal journal;
    struct activity activity;
    struct fault_files fault_files;

    /* Clients that died inside a kernel, of a cause that is not known yet. */
    LIST_HEAD(, death) deaths;
    unsigned death_count;
    uv_timer_t death_timer;
};

static inline struct monitor *monitor_of(const struct client *client)
{
    return client->server->context;
}
