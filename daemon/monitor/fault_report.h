/* Turns what a departing client leaves in its ledger into fault reports. */
#pragma once

#include "daemon/server/client.h"

#define REPORT_DIED "the process died inside the kernel"

struct ledger_record;

struct reporter {
    uid_t uid;
    pid_t pid;
    char command[CLIENT_COMMAND_BYTES];
};

struct reporter report_reporter(const struct client *client);

/* Reports a record's class. `death` is the report's detail, unless the record has a `fault`. */
void report_add(struct daemon *daemon, const struct reporter *reporter,
                struct ledger_record *record, const char *death);

/* For a connection that is ending, before the client is told anything. It closes the ledger. */
void report_collect(struct client *client);

/* The same for every client that has hung up, though the loop may not have come to that yet. */
void report_catch_up(struct daemon *daemon);
