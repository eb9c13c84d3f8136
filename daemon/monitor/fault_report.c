#include "daemon/monitor/fault_report.h"

#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/text.h"
#include "daemon/dispatch/variant.h"
#include "daemon/monitor/ledger_counts.h"
#include "proto/frame.h"

struct reporter report_reporter(const struct client *client)
{
    struct reporter reporter = {client->peer.uid, client->peer.pid};

    memcpy(reporter.command, client->command, sizeof reporter.command);
    return reporter;
}

/* Of the code that was leased, which need not be what is installed now. "" if that is not known. */
static const char *code_hash_of(const struct dispatcher *dispatcher, const Ovd__Proof *proof)
{
    const struct variant *variant;

    LIST_FOREACH (variant, &dispatcher->variants, link) {
        if (strcmp(variant->hash, proof->variant) == 0)
            return variant->recipe.override->code_hash;
    }
    return proof->code_hash;
}

/* Only a proven class can have been leased, so a client cannot fill the store with others. */
void report_add(struct daemon *daemon, const struct reporter *reporter,
                struct ledger_record *record, const char *death)
{
    struct dispatcher *dispatcher = &daemon->dispatcher;
    Ovd__Proof *proof = records_proof(record, dispatcher->proofs);
    Ovd__Fault fault = OVD__FAULT__INIT;
    char detail[80];

    if (!proof)
        return;
    text_copy(detail, sizeof detail, death);
    if (record->fault)
        snprintf(detail, sizeof detail, "the process met CUDA error %u while it held a lease",
                 (unsigned)record->fault);
    fault.uid = reporter->uid;
    fault.class_id = record->class_id;
    fault.override = proof->override;
    fault.variant = proof->variant;
    fault.shape_class = text_sanitize(record->shape_class, false);
    fault.code_hash = (char *)code_hash_of(dispatcher, proof);
    fault.device_model = proof->device_model;
    fault.class_keys = proof->shape_class;
    fault.detail = detail;
    fault.pid = (uint32_t)reporter->pid;
    fault.command = (char *)reporter->command;
    fault.created = time(NULL);
    faults_add(&dispatcher->faults, fault);
    frame_free(proof);
}

/* A process that dies closes both directions. One that has shut only its own is still alive. */
static bool has_closed(const struct client *client)
{
    struct pollfd socket = {client->socket.fd};

    return poll(&socket, 1, 0) > 0 && socket.revents & POLLHUP;
}

void report_collect(struct client *client)
{
    if (client->ledger < 0)
        return;

    /* In this order: a client that is alive may clear its token and then close, at any moment. */
    bool closed = has_closed(client);
    struct records records = records_read(client->ledger);
    struct reporter reporter = report_reporter(client);

    for (size_t i = 0; i < records.count; i++) {
        if (records.list[i].fault)
            report_add(client->daemon, &reporter, &records.list[i], "");
    }
    if (closed && records.token == client->token)
        deaths_add(client, &records);
    else
        fault_files_release(client->daemon, client->serial);
    harvest_records(client, &records);
    free(records.list);
    close(client->ledger);
    client->ledger = -1;
}

void report_catch_up(struct daemon *daemon)
{
    struct pollfd sockets[CLIENT_MAX_CLIENTS];
    struct client *clients[CLIENT_MAX_CLIENTS], *client;
    nfds_t count = 0;

    deaths_settle(daemon);
    LIST_FOREACH (client, &daemon->clients, link) {
        if (client->ledger >= 0 && count < CLIENT_MAX_CLIENTS) {
            sockets[count] = (struct pollfd){client->socket.fd, POLLRDHUP};
            clients[count++] = client;
        }
    }
    if (!count || poll(sockets, count, 0) <= 0)
        return;
    for (nfds_t i = 0; i < count; i++) {
        if (sockets[i].revents & (POLLRDHUP | POLLHUP))
            report_collect(clients[i]);
    }
}
