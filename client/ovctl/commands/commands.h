/*
 * The two functions of each command: one makes its JSON answer, and the other prints that as text.
 * command_table.c lists them.
 */
#pragma once

#include "client/ovctl/cli.h"

/* Ends with a row that has no name. The first is what a bare `ovctl` runs. */
extern const struct command command_table[];

typedef int command_act(struct cli *cli, json_t **answer, struct error *err);
typedef void command_print(const json_t *answer);

command_act status_get, health_get, metrics_get;
command_print status_print, health_print, metrics_print;

command_act top_show;
command_print top_print;

command_act events_list;
command_print events_print;

command_act run_op;
command_print run_print;

command_act explain_shape;
command_print explain_print;

command_act deny_list, deny_show, deny_add, deny_remove, deny_repro;
command_print deny_print_list, deny_print_one, deny_print_added, deny_print_removed,
    deny_print_repro;

command_act fault_list, fault_clear;
command_print fault_print_list, fault_print_cleared;

command_act clients_list;
command_print clients_print;

command_act policy_check, policy_show, policy_reload;
command_print policy_print_check, policy_print_text, policy_print_reload;

/* "3 rules, 1 ban", for a policy's status. Returns `out`. */
#define POLICY_COUNTS_BYTES 80
char *policy_count_entries(const json_t *policy, char out[POLICY_COUNTS_BYTES]);

command_act override_list, override_new, override_check;
command_print override_print_list, override_print_new, override_print_check;

command_act shapes_list, warm_file, export_file, import_file;
command_print shapes_print, warm_print, export_print, import_print;
