/* Makes a fault report from one record of a client's ledger or fault file. */
#pragma once

#include "daemon/server/client.h"
#include "proto/ledger.h"

#define FAULT_REPORT_DIED "the process died inside the kernel"

/* The process that met the fault. */
struct reporter {
    uid_t uid;
    pid_t pid;
    char command[CLIENT_COMMAND_BYTES];
    bool may_resume; /* it lives on, and can withdraw a FAULT_STALLED */
};

struct reporter fault_report_reporter(const struct client *client);

/*
 * Reports a record's class, or for FAULT_RESUMED withdraws the report. `death` is the report's
 * detail, unless the record has a `fault`.
 */
void fault_report_add(struct dispatcher *dispatcher, const struct reporter *reporter,
                      struct ledger_record *record, const char *death);
