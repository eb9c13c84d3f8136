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
                       DESCRIPTORS_MAX_CLIENTS * 2 * (size_t)CLIENT_COMMAND_BYTES <
                   FRAME_REPLY_LIMIT_BYTES - (64 << 10),
               "a scan fits in a reply, with a denial beside it");

void client_scan_begin(struct client_scan *scan, const struct server *server,
                       const struct override *override, const struct op_filter *pattern)
{
    const struct client *client;
    size_t enrolled = 0;

    LIST_FOREACH (client, &server->clients, link)
        enrolled += client->ledger >= 0;
    *scan = (struct client_scan){.next_serial = server->client_serial,
                                 .max_each = MAX_HOLDINGS / (enrolled ? enrolled : 1),
                                 .max_left = MAX_HOLDINGS,
                                 .override = override,
                                 .pattern = pattern};
}

/* A class that cannot be read counts as covered: to name too many is the lesser harm. */
static bool is_covered(const struct client_scan *scan, const struct ledger_record *record)
{
    struct shape class;
    struct error ignored;

    if (strcmp(record->override, scan->override->name) != 0)
        return false;
    return shape_pattern_text(scan->override->op, record->shape_class, &class, &ignored) ||
           !shape_has_class(&class) || pattern_covers(scan->pattern, &class) != COVERS_NONE;
}

static bool is_wanted(const struct client_scan *scan, const struct ledger_record *record)
{
    if (scan->override)
        return record->captured && is_covered(scan, record);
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

static void add_holdings(struct client_scan *scan, Ovd__Client *message,
                         const struct ledger_snapshot *snapshot, bool captured)
{
    for (size_t i = 0; i < snapshot->count; i++) {
        const struct ledger_record *record = &snapshot->list[i];

        if ((record->captured != 0) != captured || !is_wanted(scan, record))
            continue;
        if (message->n_holdings == scan->max_each || !scan->max_left) {
            message->omitted++;
        } else {
            add_holding(message, record);
            scan->max_left--;
        }
    }
}

/* Gives the number of records that it read. */
static size_t visit(struct client_scan *scan, const struct client *client)
{
    struct ledger_snapshot snapshot = ledger_snapshot_read(client->ledger);
    Ovd__Client *message = alloc_zeroed(1, sizeof *message);

    ovd__client__init(message);
    message->pid = (uint32_t)client->peer.pid;
    message->uid = client->peer.uid;
    message->command = alloc_string(client->command);
    for (int i = 0; i < BUFFER_SLOTS; i++)
        message->buffers += client->buffers[i] != NULL;
    /* Captured kernels go first, to be the last omitted: no denial can take them from a graph. */
    add_holdings(scan, message, &snapshot, true);
    add_holdings(scan, message, &snapshot, false);
    free(snapshot.list);
    if (scan->override && !message->n_holdings && !message->omitted) {
        frame_free(message);
    } else {
        scan->clients = alloc_resize(scan->clients, scan->count + 1, sizeof(Ovd__Client *));
        scan->clients[scan->count++] = message;
    }
    return snapshot.count;
}

static bool is_counted(const struct client_scan *scan, const struct client *asker,
                       const struct client *client)
{
    bool has_left = client->token && client->ledger < 0;

    if (scan->override)
        return client->ledger >= 0;
    return client != asker && !has_left && client_may_see(asker, client->peer.uid);
}

bool client_scan_awaited(struct client_scan *scan, struct request *request)
{
    const struct client *asker = request->client, *client;
    size_t records = 0;

    LIST_FOREACH (client, &asker->server->clients, link) {
        if (!asker->channel || client->serial > scan->next_serial ||
            !is_counted(scan, asker, client))
            continue;
        if (records >= LEDGER_SNAPSHOT_RECORDS_PER_TURN) {
            request_wait(request, clock_now_ns());
            return true;
        }
        if (command_line_awaited(request, client))
            return true;
        records += visit(scan, client);
        scan->next_serial = client->serial - 1;
    }
    scan->next_serial = 0;
    return false;
}

void client_scan_clear(struct client_scan *scan)
{
    for (size_t i = 0; i < scan->count; i++)
        frame_free(scan->clients[i]);
    free(scan->clients);
    *scan = (struct client_scan){0};
}
