/* The handler of each kind of request. Each is in the file of this folder that its prefix names. */
#pragma once

#include "daemon/server/request.h"

/* Sets server->routes. The handlers need the server's context to be the monitor. */
void routes_install(struct server *server);

request_handler buffers_add, buffers_release;
request_handler deny_list, deny_add, deny_remove;
request_handler enrol_begin, enrol_open_page, enrol_open_fault_file;
request_handler explain_begin, explain_warm;
request_handler fault_list, fault_clear;
request_handler guard_explain_begin;
request_handler guard_lease_ask;
request_handler guard_trial_begin, guard_trial_extend, guard_trial_report;
request_handler import_begin;
request_handler lease_ask;
request_handler lease_check_begin;
request_handler list_clients_begin;
request_handler monitoring_activity, monitoring_events, monitoring_metrics;
request_handler run_begin;
request_handler status_hello, status_report, status_list_overrides, status_reload_policy,
    status_show_policy;
