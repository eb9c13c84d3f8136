/* The supervisor: one loop that owns the socket, the clients and the dispatcher. */
#pragma once

#include <stddef.h>

#include "base/array.h"
#include "daemon/dispatch/dispatcher.h"
#include "daemon/monitor/client_exit.h"
#include "daemon/monitor/fault_files.h"
#include "daemon/monitor/http.h"
#include "daemon/options.h"
#include "daemon/server/listener.h"
#include "daemon/server/socket_repair.h"
#include "daemon/store/activity.h"
#include "daemon/store/journal.h"

#define DAEMON_STORES 5

struct daemon {
    const struct options *options;
    struct dispatcher dispatcher;
    struct listener listener;
    struct upkeep upkeep;
    struct http http;
    struct journal journal;
    struct activity activity;
    struct store *stores[DAEMON_STORES]; /* all that are open, whoever uses them */
    char *state_folder, *scratch_folder;
    int64_t started;

    LIST_HEAD(, client) clients; /* newest first */
    uint64_t client_serial;
    bool reading_command;
    unsigned client_count, buffer_count;
    TAILQ_HEAD(, request) requests;
    struct deaths deaths;
    struct fault_files fault_files;

    uv_signal_t signals[3];
    bool stopping;
    uv_idle_t spin;
    uint64_t spin_window_ns, spin_until_ns;
};

/* Serves until SIGTERM or SIGINT. */
int daemon_run(const struct options *options, struct error *err);

/* Keeps the loop awake for a moment, as the next step of a call is likely to come. See spin.h. */
void daemon_stay_awake(struct daemon *daemon);
