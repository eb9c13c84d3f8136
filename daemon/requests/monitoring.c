/* Requests for what the daemon has been doing: its activity, its metrics and its events. */
#include <stdlib.h>

#include "daemon/common/event.h"
#include "daemon/dispatch/decide.h"
#include "daemon/monitor/ledger_counts.h"
#include "daemon/monitor/metrics.h"
#include "daemon/server/request.h"
#include "proto/frame.h"

_Static_assert(ACTIVITY_MAX_ROWS *(2 * SHAPE_TEXT_BYTES + 250) < FRAME_REPLY_LIMIT_BYTES &&
                   JOURNAL_MAX_EVENTS * (2 * JOURNAL_TEXT_BYTES + 100) < FRAME_REPLY_LIMIT_BYTES,
               "each list fits in one reply");

/* A request that is answered once every ledger has been read. */
struct reading {
    struct request request;
    uint64_t cursor;
    void (*reply)(struct request *request, struct daemon *daemon);
};

static void resume(struct request *request)
{
    struct reading *reading = (struct reading *)request;

    if (request_is_abandoned(request))
        request_fail_late(request);
    else if (harvest_step(request->client->daemon, &reading->cursor))
        reading->reply(request, request->client->daemon);
    else
        request_wait(request, clock_now_ns());
}

static int read_ledgers(const struct incoming *in, void (*reply)(struct request *, struct daemon *))
{
    static const struct request_kind KIND = {sizeof(struct reading), resume};
    struct reading *reading = request_new(in, &KIND);

    reading->cursor = HARVEST_FROM_THE_START;
    reading->reply = reply;
    resume(&reading->request);
    return 0;
}

static const char *pending_work(struct entry *entry)
{
    struct decision decision;

    decide(entry, entry->pursued_since_ns, &decision);
    if (decision.choice.advance == CHOICE_NONE)
        return decision.choice.prepare == CHOICE_NONE ? NULL : "planning";
    return decision.candidates[decision.choice.advance].state < CANDIDATE_UNTRIED ? "compiling"
                                                                                  : "trial";
}

static void mark_pending(struct daemon *daemon)
{
    struct activity_row *row;
    struct entry *entry;

    TAILQ_FOREACH (row, &daemon->activity.rows, link)
        row->pending = NULL;
    LIST_FOREACH (entry, &daemon->dispatcher.pursued, pursued_link) {
        row = activity_find(&daemon->activity, &entry->shape);
        if (row && !row->pending)
            row->pending = pending_work(entry);
    }
}

static void reply_activity(struct request *request, struct daemon *daemon)
{
    mark_pending(daemon);

    Ovd__Activity message = activity_list(&daemon->activity, daemon->dispatcher.proofs);
    request_reply(request, REPLY(ACTIVITY, activity, &message), -1);
    activity_free_list(&message);
}

int monitor_activity(struct incoming *in, struct error *err)
{
    (void)err;
    return read_ledgers(in, reply_activity);
}

static void reply_metrics(struct request *request, struct daemon *daemon)
{
    Ovd__Metrics message = OVD__METRICS__INIT;

    message.text = metrics_text(daemon);
    request_reply(request, REPLY(METRICS, metrics, &message), -1);
    free(message.text);
}

int monitor_metrics(struct incoming *in, struct error *err)
{
    (void)err;
    return read_ledgers(in, reply_metrics);
}

/* A fault report names a user's command. */
static bool is_private(const Ovd__Event *event)
{
    return strcmp(event->kind, EVENT_FAULT) == 0 || strcmp(event->kind, EVENT_FAULT_CLEARED) == 0;
}

int monitor_events(struct incoming *in, struct error *err)
{
    Ovd__Event *list[JOURNAL_MAX_EVENTS], *event;
    Ovd__Events message = OVD__EVENTS__INIT;
    uint64_t after = in->message->list_events->after;

    (void)err;
    message.events = list;
    while (message.n_events < JOURNAL_MAX_EVENTS &&
           (event = journal_next(&in->client->daemon->journal, after))) {
        after = event->serial;
        if (is_private(event) && !client_is_privileged(in->client))
            frame_free(event);
        else
            list[message.n_events++] = event;
    }
    client_reply(in->client, in->message->id, REPLY(EVENTS, events, &message), -1);
    for (size_t i = 0; i < message.n_events; i++)
        frame_free(list[i]);
    return 0;
}
