/* ovctl status. */
#include <stdio.h>

#include "client/ovctl/commands/commands.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/remote.h"

static bool is_degraded(const json_t *status)
{
    json_t *device;
    size_t i;

    json_array_foreach (json_object_get(status, "devices"), i, device) {
        if (member_string(device, "problem", NULL))
            return true;
    }
    return json_array_size(json_object_get(status, "problems")) ||
           member_string(json_object_get(status, "policy"), "error", NULL);
}

int status_get(struct cli *cli, json_t **answer, struct error *err)
{
    int rc = remote_status(cli, answer, err);

    if (!rc)
        json_object_set_new(*answer, "health",
                            json_string(is_degraded(*answer) ? "degraded" : "ok"));
    return rc;
}

static void print_policy(const json_t *policy)
{
    const char *error = member_string(policy, "error", NULL);
    char counts[POLICY_COUNTS_BYTES];
    json_t *warning;
    size_t i;

    print_field("policy", "%s (%s, loaded %s)", member_string(policy, "path", "shipped"),
                policy_count_entries(policy, counts), member_string(policy, "loaded", "never"));
    print_field("policy hash", "%s", member_string(policy, "hash", "unknown"));
    json_array_foreach (json_object_get(policy, "warnings"), i, warning)
        print_field("", "%s", json_string_value(warning));
    if (error)
        print_field("problem", "an edit is not in force: %s", error);
}

static void print_devices(const json_t *status)
{
    static const struct column COLUMNS[] = {
        {"#", "number"},
        {"DEVICE", "name"},
        {"MODEL", "model"},
        {"ARCH", "arch"},
        {"EXECUTOR", "state", "not running"},
        {"PID", "pid"},
        {"QUEUED", "queued"},
        {"PROBLEM", "problem"},
        {NULL},
    };
    json_t *rows = json_deep_copy(json_object_get(status, "devices")), *row, *executor;
    size_t i, j;

    json_array_foreach (rows, i, row) {
        json_array_foreach (json_object_get(status, "executors"), j, executor) {
            if (json_equal(json_object_get(executor, "device"), json_object_get(row, "name")))
                json_object_update(row, executor);
        }
    }
    print_table(rows, COLUMNS);
    json_decref(rows);
}

static void print_counters(json_t *counters)
{
    static const struct column COLUMNS[] = {{"COUNTER", "name"}, {"VALUE", "value"}, {NULL}};
    json_t *rows = json_array(), *value;
    const char *name;

    json_object_foreach (counters, name, value)
        json_array_append_new(rows, json_pack("{ss sO}", "name", name, "value", value));
    print_table(rows, COLUMNS);
    json_decref(rows);
}

void status_print(const json_t *answer)
{
    static const struct column HEAD[] = {{"driver", "driver"}, {"compiler", "compiler"},
                                         {"health", "health"}, {"socket", "socket"},
                                         {"state", "state"},   {NULL}};
    static const struct column LOAD[] = {{"clients", "clients"},     {"buffers", "buffers"},
                                         {"compiling", "compiling"}, {"on trial", "on_trial"},
                                         {"faults", "faults"},       {NULL}};
    const char *why = member_string(answer, "backend_reason", NULL);
    const char *lacks = member_string(answer, "sandbox_reason", NULL);
    json_t *problem;
    size_t i;

    print_field("daemon", "ovd %s, pid %lld, started %s", member_string(answer, "release", ""),
                member_integer(answer, "pid"), member_string(answer, "started", ""));
    print_field("back end", "%s%s%s", member_string(answer, "backend", ""), why ? ", because " : "",
                why ? why : "");
    if (member_string(answer, "sandbox", NULL))
        print_field("sandbox", "%s%s%s", member_string(answer, "sandbox", ""),
                    lacks ? ", because " : "", lacks ? lacks : "");
    print_fields(answer, HEAD);
    print_policy(json_object_get(answer, "policy"));
    json_array_foreach (json_object_get(answer, "problems"), i, problem) {
        if (json_is_string(problem))
            print_field("problem", "%s", json_string_value(problem));
    }
    print_fields(answer, LOAD);
    putchar('\n');
    print_devices(answer);
    putchar('\n');
    print_counters(json_object_get(answer, "counters"));
}
