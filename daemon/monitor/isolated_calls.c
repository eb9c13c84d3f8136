#include "daemon/monitor/isolated_calls.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "daemon/dispatch/guard_decide.h"

struct isolated_count {
    LIST_ENTRY(isolated_count) link;
    struct guard_call call;
    uint64_t calls; /* what the ledger showed when it was last read */
};

static uint64_t calls_in(const struct ledger_snapshot *snapshot, const char *class_id)
{
    uint64_t calls = 0;

    for (size_t i = 0; i < snapshot->count; i++) {
        if (strcmp(snapshot->list[i].class_id, class_id) == 0)
            calls += snapshot->list[i].calls;
    }
    return calls;
}

static uint64_t read_calls(const struct client *client, const char *class_id)
{
    struct ledger_snapshot snapshot = ledger_snapshot_read(client->ledger);
    uint64_t calls = calls_in(&snapshot, class_id);

    free(snapshot.list);
    return calls;
}

static void advance(struct client *client, struct isolated_count *count, uint64_t calls)
{
    struct route_subject subject = guard_decide_subject(client->server->dispatcher, &count->call);

    if (calls > count->calls)
        route_note_clean_calls(&subject, calls - count->calls);
    count->calls = calls;
}

/* Sets *before to how many counts come before the one that it gives, or to all if that is NULL. */
static struct isolated_count *find(const struct client *client, const char *class_id,
                                   size_t *before)
{
    struct isolated_count *count;

    *before = 0;
    LIST_FOREACH (count, &client->isolated_counts, link) {
        if (strcmp(count->call.class_id, class_id) == 0)
            break;
        ++*before;
    }
    return count;
}

void isolated_calls_add(struct client *client, const struct guard_call *call)
{
    size_t before;
    struct isolated_count *count = find(client, call->class_id, &before);

    if (count)
        advance(client, count, read_calls(client, call->class_id));
}

void isolated_calls_watch(struct client *client, const struct guard_call *call, bool is_isolated)
{
    size_t before;
    struct isolated_count *count = find(client, call->class_id, &before);

    if (count && !is_isolated) {
        LIST_REMOVE(count, link);
        free(count);
    } else if (!count && is_isolated && client->ledger >= 0 && before < LEDGER_MAX_RECORDS) {
        count = alloc_zeroed(1, sizeof *count);
        count->call = *call;
        count->calls = read_calls(client, call->class_id);
        LIST_INSERT_HEAD(&client->isolated_counts, count, link);
    }
}

void isolated_calls_finish(struct client *client, const struct ledger_snapshot *snapshot)
{
    for (struct isolated_count *count = LIST_FIRST(&client->isolated_counts), *next; count;
         count = next) {
        next = LIST_NEXT(count, link);
        advance(client, count, calls_in(snapshot, count->call.class_id));
        free(count);
    }
    LIST_INIT(&client->isolated_counts);
}
