#include "daemon/monitor/client_scan.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/text.h"
#include "daemon/monitor/ledger_snapshot.h"
#include "daemon/server/command_line.h"
#include "proto/frame.h"

#define MAX_HOLDINGS 6144

_Static_assert(MAX_HOLDINGS * sizeof(struct ledger_record) +
                       CLIENT_MAX_CLIENTS * 2 * (size_t)CLIENT_COMMAND_BYTES <
                   FRAME_REPLY_LIMIT_BYTES - (64 << 10),
               "a census fits in a reply, with a denial beside it");

void census_begin(struct census *census, const struct daemon *daemon)
{
    const struct client *client;
    size_t enrolled = 0;

    LIST_FOREACH (client, &daemon->clients, link)
        enrolled += client->ledger >= 0;
    *census = (struct census){.next_serial = daemon->client_serial,
                              .share = MAX_HOLDINGS / (enrolled ? enrolled : 1),
                              .room = MAX_HOLDINGS};
}

void census_begin_holders(struct census *census, const struct daemon *daemon,
                          const struct override *override, const struct op_filter *pattern)
{
    census_begin(census, daemon);
    census->override = override;
    census->pattern = pattern;
}

/* A class that cannot be read counts as covered: to name too many is the lesser harm. */
static bool is_covered(const struct census *census, const struct ledger_record *record)
{
    struct shape class;
    struct error ignored;

    if (strcmp(record->override, census->override->name) != 0)
        return false;
    return shape_pattern_text(census->override->op, record->shape_class, &class, &ignored) ||
           !shape_has_class(&class) || pattern_covers(census->pattern, &class) != COVERS_NONE;
}

static bool is_wanted(const struct census *census, const struct ledger_record *record)
{
    if (census->override)
        return record->captured && is_covered(census, record);
    return record->captured || record->leased_shapes;
}

static char *clean_copy(const char *text)
{
    return text_sanitize(alloc_string(text), false);
}

/* Every part is allocated as in an unpacked message, so that frame_free can take it. */
static void add_holding(Ovd__Client *message, const struct ledger_record *record)
{
    Ovd__Holding *holding = alloc_zeroed(1, sizeof *holding);

    ovd__holding__init(holding);
    holding->override = clean_copy(record->override);
    holding->variant = clean_copy(record->variant);
    holding->shape_class = clean_copy(record->shape_class);
    holding->shapes = record->leased_shapes;
    holding->calls = record->calls;
    holding->captured = record->captured != 0;
    message->holdings =
        alloc_resize(message->holdings, message->n_holdings + 1, sizeof(Ovd__Holding *));
    message->holdings[message->n_holdings++] = holding;
}

static void add_holdings(struct census *census, Ovd__Client *message, const struct records *records,
                         bool captured)
{
    for (size_t i = 0; i < records->count; i++) {
        const struct ledger_record *record = &records->list[i];

        if ((record->captured != 0) != captured || !is_wanted(census, record))
            continue;
        if (message->n_holdings == census->share || !census->room) {
            message->omitted++;
        } else {
            add_holding(message, record);
            census->room--;
        }
    }
}

/* Gives the number of records that it read. */
static size_t visit(struct census *census, const struct client *client)
{
    struct records records = records_read(client->ledger);
    Ovd__Client *message = alloc_zeroed(1, sizeof *message);

    ovd__client__init(message);
    message->pid = (uint32_t)client->peer.pid;
    message->uid = client->peer.uid;
    message->command = alloc_string(client->command);
    for (int i = 0; i < CLIENT_MAX_BUFFERS; i++)
        message->buffers += client->buffers[i] != NULL;
    /* Captured kernels first: no denial takes them away, so they are the last to be left out. */
    add_holdings(census, message, &records, true);
    add_holdings(census, message, &records, false);
    free(records.list);
    if (census->override && !message->n_holdings && !message->omitted) {
        frame_free(message);
    } else {
        census->clients = alloc_resize(census->clients, census->count + 1, sizeof(Ovd__Client *));
        census->clients[census->count++] = message;
    }
    return records.count;
}

static bool is_counted(const struct census *census, const struct client *asker,
                       const struct client *client)
{
    bool has_left = client->token && client->ledger < 0;

    if (census->override)
        return client->ledger >= 0;
    return client != asker && !has_left && client_may_see(asker, client->peer.uid);
}

bool census_awaited(struct census *census, struct request *request)
{
    const struct client *asker = request->client, *client;
    size_t records = 0;

    LIST_FOREACH (client, &asker->daemon->clients, link) {
        if (!asker->channel || client->serial > census->next_serial ||
            !is_counted(census, asker, client))
            continue;
        if (records >= RECORDS_PER_TURN) {
            request_wait(request, clock_now_ns());
            return true;
        }
        if (command_awaited(request, client))
            return true;
        records += visit(census, client);
        census->next_serial = client->serial - 1;
    }
    census->next_serial = 0;
    return false;
}

void census_clear(struct census *census)
{
    for (size_t i = 0; i < census->count; i++)
        frame_free(census->clients[i]);
    free(census->clients);
    *census = (struct census){0};
}
