/* The table that leads from each kind of request to its handler. */
#include "base/array.h"
#include "daemon/requests/handlers.h"

static const struct request_route ROUTES[] = {
    [OVD__REQUEST__BODY_HELLO] = {status_hello},
    [OVD__REQUEST__BODY_ADD_BUFFER] = {buffers_add},
    [OVD__REQUEST__BODY_RELEASE_BUFFER] = {buffers_release},
    [OVD__REQUEST__BODY_RUN] = {run_begin},
    [OVD__REQUEST__BODY_EXPLAIN] = {explain_begin, .needs_exits = true},
    [OVD__REQUEST__BODY_STATUS] = {status_report, .needs_exits = true},
    [OVD__REQUEST__BODY_LIST_DENIALS] = {deny_list},
    [OVD__REQUEST__BODY_ADD_DENIAL] = {deny_add, "add a denial", .needs_exits = true},
    [OVD__REQUEST__BODY_REMOVE_DENIALS] = {deny_remove, "remove a denial"},
    [OVD__REQUEST__BODY_RELOAD_POLICY] = {status_reload_policy, "reload the policy"},
    [OVD__REQUEST__BODY_LIST_OVERRIDES] = {status_list_overrides},
    [OVD__REQUEST__BODY_ENROL] = {enrol_begin},
    [OVD__REQUEST__BODY_ASK_LEASE] = {lease_ask, .needs_exits = true},
    [OVD__REQUEST__BODY_LIST_CLIENTS] = {list_clients_begin, .needs_exits = true},
    [OVD__REQUEST__BODY_LIST_FAULTS] = {fault_list, .needs_exits = true},
    [OVD__REQUEST__BODY_CLEAR_FAULTS] = {fault_clear, "clear a fault report", .needs_exits = true},
    [OVD__REQUEST__BODY_LIST_ACTIVITY] = {monitoring_activity},
    [OVD__REQUEST__BODY_LIST_EVENTS] = {monitoring_events, .needs_exits = true},
    [OVD__REQUEST__BODY_METRICS] = {monitoring_metrics, .needs_exits = true},
    [OVD__REQUEST__BODY_WARM] = {explain_warm},
    [OVD__REQUEST__BODY_IMPORT_ENTRIES] = {import_begin, "import"},
    [OVD__REQUEST__BODY_CHECK_LEASE] = {lease_check_begin},
    [OVD__REQUEST__BODY_PREVIEW_DENIAL] = {deny_add, "add a denial", .needs_exits = true},
    [OVD__REQUEST__BODY_SHOW_POLICY] = {status_show_policy, "read the policy"},
    [OVD__REQUEST__BODY_OPEN_GENERATION_PAGE] = {enrol_open_page},
    [OVD__REQUEST__BODY_OPEN_FAULT_FILE] = {enrol_open_fault_file},
    [OVD__REQUEST__BODY_BEGIN_TRIAL] = {guard_trial_begin},
    [OVD__REQUEST__BODY_EXTEND_TRIAL] = {guard_trial_extend},
    [OVD__REQUEST__BODY_REPORT_VERDICT] = {guard_trial_report},
};

void routes_install(struct server *server)
{
    server->routes = ROUTES;
    server->route_count = ARRAY_COUNT(ROUTES);
}
