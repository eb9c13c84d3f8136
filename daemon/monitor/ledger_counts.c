#include "daemon/monitor/ledger_counts.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "proto/frame.h"

static void count_class(struct daemon *daemon, const struct op *op,
                        const struct ledger_record *record, const struct usage *usage)
{
    struct error ignored;
    struct shape class;

    if (!shape_pattern_text(op, record->shape_class, &class, &ignored) && shape_has_class(&class))
        activity_record(&daemon->activity, &class, usage);
}

/* Since the calls, the override may have been removed, and its proof forgotten. */
static const struct op *op_of(const struct dispatcher *dispatcher, const char *override)
{
    const struct planning *planning;

    LIST_FOREACH (planning, &dispatcher->plannings, link) {
        if (strcmp(planning->planner.override->name, override) == 0)
            return planning->planner.override->op;
    }
    return NULL;
}

static void count_leased(struct daemon *daemon, const struct ledger_record *record, uint64_t calls)
{
    Ovd__Proof *proof = records_proof(record, daemon->dispatcher.proofs);
    const struct op *op = op_of(&daemon->dispatcher, record->override);

    if (op && database_is_id(record->class_id))
        count_class(daemon, op, record,
                    &(struct usage){record->override, "", record->class_id, calls, true,
                                    proof ? (double)calls * proof->kernel_us : 0});
    frame_free(proof);
}

static void count(struct daemon *daemon, const struct ledger_record *record, uint64_t calls)
{
    struct error ignored;
    const struct op *op;

    if (strcmp(record->override, "reference") != 0)
        count_leased(daemon, record, calls);
    else if (!op_find(record->variant, &op, &ignored))
        count_class(daemon, op, record, &(struct usage){"reference", "", "", calls, true});
}

/* Brings a record's tally up to date, and gives the calls since. A record may have been reused. */
static uint64_t catch_up(struct client *client, size_t index, const struct ledger_record *record)
{
    if (index == client->tally_count) {
        client->tallies = alloc_resize(client->tallies, index + 1, sizeof *client->tallies);
        client->tallies[client->tally_count++] = (struct tally){0};
    }

    struct tally *tally = &client->tallies[index];
    bool goes_on = strcmp(tally->class_id, record->class_id) == 0 && tally->calls <= record->calls;
    uint64_t calls = record->calls - (goes_on ? tally->calls : 0);
    memcpy(tally->class_id, record->class_id, sizeof tally->class_id);
    tally->calls = record->calls;
    return calls;
}

void harvest_begin(struct client *client)
{
    struct records records = records_read(client->ledger);

    for (size_t i = 0; i < records.count; i++)
        catch_up(client, i, &records.list[i]);
    free(records.list);
}

void harvest_records(struct client *client, const struct records *records)
{
    for (size_t i = 0; i < records->count; i++) {
        uint64_t calls = catch_up(client, i, &records->list[i]);
        if (calls)
            count(client->daemon, &records->list[i], calls);
    }
}

bool harvest_step(struct daemon *daemon, uint64_t *cursor)
{
    struct client *client;
    size_t read = 0;

    LIST_FOREACH (client, &daemon->clients, link) {
        if (client->serial >= *cursor)
            continue;
        if (read >= RECORDS_PER_TURN)
            return false;

        struct records records = records_read(client->ledger);
        harvest_records(client, &records);
        read += records.count;
        free(records.list);
        *cursor = client->serial;
    }
    return true;
}
