/* Requests for what the daemon has been doing: its activity, its metrics and its events. */
#include <stdlib.h>

#include "daemon/common/event.h"
#include "daemon/dispatch/decide.h"
#include "daemon/dispatch/guard_turns.h"
#include "daemon/monitor/ledger_counts.h"
#include "daemon/monitor/metrics.h"
#include "daemon/requests/handlers.h"
#include "proto/frame.h"

_Static_assert(ACTIVITY_MAX_ROWS *(2 * SHAPE_TEXT_BYTES + 250) < FRAME_REPLY_LIMIT_BYTES &&
                   JOURNAL_MAX_EVENTS * (2 * JOURNAL_TEXT_BYTES + 100) < FRAME_REPLY_LIMIT_BYTES,
               "each list fits in one reply");

/* A request that is answered once every ledger has been read. */
struct reading {
    struct request request;
    uint64_t cursor;
    void (*reply)(struct request *request, struct monitor *monitor);
};

static void resume(struct request *request)
{
    struct reading *reading = (struct reading *)request;

    if (request_is_abandoned(request))
        request_fail_late(request);
    else if (ledger_counts_step(monitor_of(request->client), &reading->cursor))
        reading->reply(request, monitor_of(request->client));
    else
        request_wait(request, clock_now_ns());
}

static int read_ledgers(const struct incoming *in,
                        void (*reply)(struct request *, struct monitor *))
{
    static const struct request_kind KIND = {sizeof(struct reading), resume};
    struct reading *reading = request_new(in, &KIND);

    reading->reply = reply;
    resume(&reading->request);
    return 0;
}

static const char *pending_work(struct known_call *known)
{
    struct decision decision;

    decide(known, known->in_progress_since_ns, &decision);
    if (decision.choice.advance == CHOICE_NONE)
        return decision.choice.prepare == CHOICE_NONE ? NULL : "planning";
    return decision.statuses[decision.choice.advance].state < CANDIDATE_UNTRIED ? "compiling"
                                                                                : "trial";
}

static void mark_pending(struct monitor *monitor)
{
    struct activity_row *row = NULL;
    struct known_call *known;
    struct guard_turn *turn;

    while ((row = activity_next(&monitor->activity, row)))
        row->pending = NULL;
    LIST_FOREACH (known, &monitor->dispatcher->in_progress, in_progress_link) {
        row = activity_find(&monitor->activity, &known->shape);
        if (row && !row->pending)
            row->pending = pending_work(known);
    }
    TAILQ_FOREACH (turn, &monitor->dispatcher->guard_turns.all, link) {
        if ((row = activity_find(&monitor->activity, &turn->call.shape)))
            row->pending = "trial";
    }
}

static void reply_activity(struct request *request, struct monitor *monitor)
{
    mark_pending(monitor);

    Ovd__Activity message = activity_list(&monitor->activity, monitor->dispatcher->proofs);
    request_reply(request, REPLY(ACTIVITY, activity, &message), -1);
    activity_free_list(&message);
}

int monitoring_activity(struct incoming *in, struct error *err)
{
    (void)err;
    return read_ledgers(in, reply_activity);
}

static void reply_metrics(struct request *request, struct monitor *monitor)
{
    Ovd__Metrics message = OVD__METRICS__INIT;

    message.text = metrics_text(monitor);
    request_reply(request, REPLY(METRICS, metrics, &message), -1);
    free(message.text);
}

int monitoring_metrics(struct incoming *in, struct error *err)
{
    (void)err;
    return read_ledgers(in, reply_metrics);
}

/* Only privileged clients see fault events, because they name a user's command line. */
static bool is_private(const Ovd__Event *event)
{
    return strcmp(event->kind, EVENT_FAULT) == 0 || strcmp(event->kind, EVENT_FAULT_CLEARED) == 0;
}

int monitoring_events(struct incoming *in, struct error *err)
{
    Ovd__Event *list[JOURNAL_MAX_EVENTS], *event;
    Ovd__Events message = OVD__EVENTS__INIT;
    uint64_t after = in->message->list_events->after;

    (void)err;
    message.events = list;
    while (message.n_events < JOURNAL_MAX_EVENTS &&
           (event = journal_next(&monitor_of(in->client)->journal, after))) {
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
