#include "daemon/monitor/ledger_counts.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "daemon/dispatch/known_call.h"
#include "kernels/contract/guard_op.h"
#include "proto/frame.h"

/* Looks among the planners, which are never freed: the override may have left the registry. */
static const struct op *op_of(const struct dispatcher *dispatcher, const char *override)
{
    const struct override_planner *planner;

    LIST_FOREACH (planner, &dispatcher->planners, link) {
        if (strcmp(planner->process.override->name, override) == 0)
            return planner->process.override->op;
    }
    return NULL;
}

/* Parses the record's class. If `op` is NULL, the class is one of the guard called `name`. */
static bool read_class(const struct client *client, const struct ledger_record *record,
                       const struct op *op, const char *name, struct shape *class)
{
    struct error ignored;

    return !shape_pattern_text(op ? op : &guard_op_any, record->shape_class, class, &ignored) &&
           shape_has_class(class) &&
           (op || !guard_op_find_for_user(name, client->peer.uid, &class->op, &ignored));
}

/* A record of declined calls names "reference" as its override, and its op as its variant. */
static void count_declined(struct client *client, const struct ledger_record *record,
                           uint64_t calls)
{
    const struct op *op;
    struct error ignored;
    struct shape class;

    if (op_find(record->variant, &op, &ignored))
        op = NULL;
    if (read_class(client, record, op, record->variant, &class))
        activity_record(&monitor_of(client)->activity, &class,
                        &(struct activity_usage){"reference", "", "", calls, true});
}

static void count_served(struct client *client, const struct ledger_record *record, uint64_t calls)
{
    struct monitor *monitor = monitor_of(client);
    const struct op *op = op_of(monitor->dispatcher, record->override);
    struct shape class;

    if (!database_is_id(record->class_id) ||
        !read_class(client, record, op, record->override, &class))
        return;

    Ovd__Proof *proof = store_get(monitor->dispatcher->proofs, record->class_id);
    /* The daemon never sees a guard's isolated calls, so the client counts those too. */
    bool isolated = !op && record->isolated_shapes && !record->leased_shapes;
    activity_record(&monitor->activity, &class,
                    &(struct activity_usage){record->override, "", record->class_id, calls, true,
                                             proof ? (double)calls * proof->kernel_us : 0,
                                             isolated});
    frame_free(proof);
}

/* A record's calls since it was last read. The client may have reused it for another class. */
static uint64_t take_new_calls(struct client *client, size_t index,
                               const struct ledger_record *record)
{
    if (index == client->counted_records) {
        client->ledger_counts =
            alloc_resize(client->ledger_counts, index + 1, sizeof *client->ledger_counts);
        client->ledger_counts[client->counted_records++] = (struct ledger_count){0};
    }

    struct ledger_count *counted = &client->ledger_counts[index];
    bool goes_on =
        strcmp(counted->class_id, record->class_id) == 0 && counted->calls <= record->calls;
    uint64_t calls = record->calls - (goes_on ? counted->calls : 0);
    memcpy(counted->class_id, record->class_id, sizeof counted->class_id);
    counted->calls = record->calls;
    return calls;
}

void ledger_counts_begin(struct client *client)
{
    struct ledger_snapshot snapshot = ledger_snapshot_read(client->ledger);

    for (size_t i = 0; i < snapshot.count; i++)
        take_new_calls(client, i, &snapshot.list[i]);
    free(snapshot.list);
}

void ledger_counts_add(struct client *client, const struct ledger_snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->count; i++) {
        const struct ledger_record *record = &snapshot->list[i];
        uint64_t calls = take_new_calls(client, i, record);

        if (calls && strcmp(record->override, "reference") == 0)
            count_declined(client, record, calls);
        else if (calls)
            count_served(client, record, calls);
    }
}

bool ledger_counts_step(struct monitor *monitor, uint64_t *cursor)
{
    struct client *client;
    size_t read = 0;

    LIST_FOREACH (client, &monitor->server->clients, link) {
        if (*cursor && client->serial >= *cursor)
            continue;
        if (read >= LEDGER_SNAPSHOT_RECORDS_PER_TURN)
            return false;

        struct ledger_snapshot snapshot = ledger_snapshot_read(client->ledger);
        ledger_counts_add(client, &snapshot);
        read += snapshot.count;
        free(snapshot.list);
        *cursor = client->serial;
    }
    return true;
}
