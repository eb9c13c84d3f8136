/*
 * One function for each kind of request. On failure it has sent nothing, and the caller replies
 * with the error. On success it has replied, or made a struct request that will.
 */
#pragma once

#include "daemon/server/client.h"

struct incoming {
    struct client *client;
    const Ovd__Request *message; /* borrowed */
    int fd;                      /* a handler that keeps it sets this to -1 */
};

typedef int request_handler(struct incoming *in, struct error *err);

request_handler buffer_add, buffer_release;
request_handler run_begin, explain_begin, explain_warm;
request_handler status_hello, status_report, status_list_overrides, status_reload_policy,
    status_show_policy;
request_handler deny_list, deny_add, deny_preview, deny_remove;
request_handler enrol_begin, enrol_open_page, enrol_open_fault_file;
request_handler lease_ask, lease_check;
request_handler fault_list, fault_clear;
request_handler roster_list;
request_handler monitor_activity, monitor_events, monitor_metrics;
request_handler merge_begin;
