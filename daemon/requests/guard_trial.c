/* The requests of a client that tries its own guard: to get a turn, to keep it, and to report. */
#include "daemon/dispatch/guard_turns.h"
#include "daemon/dispatch/guard_verdict.h"
#include "daemon/requests/handlers.h"
#include "daemon/requests/lease_reply.h"

struct report_request {
    struct request request;
    uint64_t proof_until_ns;
};

/* While another connection holds the class's trial, this one is free to try something else. */
static bool is_needed(const struct dispatcher *dispatcher, const struct guard_turn *turn,
                      const struct guard_decision *decision)
{
    return decision->state == CANDIDATE_ON_TRIAL &&
           guard_turns_of_class(dispatcher, &turn->call)->state != TURN_RUNNING;
}

static void await_turn(struct request *request)
{
    struct dispatcher *dispatcher = request->client->server->dispatcher;
    struct guard_turn *turn = guard_turns_find(dispatcher, request->client->serial);
    uint64_t limit_ns = request_wait_limit_ns(request);
    Ovd__Turn message = OVD__TURN__INIT;
    struct guard_decision decision;

    if (!turn) {
        request_fail_late(request);
        return;
    }
    guard_decide(dispatcher, &turn->call, (struct guard_question){request->started_ns}, &decision);
    guard_decide_release(&decision);

    Ovd__Settings settings = guard_decide_settings(&decision);
    if (!is_needed(dispatcher, turn, &decision)) {
        guard_turns_end(dispatcher, turn->holder);
    } else if (guard_turns_start(dispatcher, turn, decision.match.settings)) {
        message.granted = true;
    } else if (clock_now_ns() >= limit_ns) {
        guard_turns_pause(dispatcher, turn);
        message.waiting = true;
    } else {
        request_wait(request, limit_ns);
        return;
    }
    message.settings = &settings;
    request_reply(request, REPLY(TURN, turn, &message), -1);
}

int guard_trial_begin(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct request), await_turn};
    struct client *client = in->client;
    struct guard_call call;

    if (guard_call_decode(client->server->dispatcher, in->message->begin_trial, client->peer.uid,
                          &call, err) ||
        guard_turns_join(client->server->dispatcher, client->serial, &call, err))
        return err->code;
    await_turn(request_new(in, &KIND));
    return 0;
}

int guard_trial_extend(struct incoming *in, struct error *err)
{
    Ovd__Empty done = OVD__EMPTY__INIT;

    if (guard_turns_extend(in->client->server->dispatcher, in->client->serial,
                           in->message->extend_trial->duration_ms, err))
        return err->code;
    client_reply(in->client, in->message->id, REPLY(DONE, done, &done), -1);
    return 0;
}

static void await_disk(struct request *request)
{
    struct report_request *report = (struct report_request *)request;
    Ovd__Empty done = OVD__EMPTY__INIT;

    if (!request_awaits_store(request) &&
        !lease_reply_awaits_proof(request, true, &report->proof_until_ns))
        request_reply(request, REPLY(DONE, done, &done), -1);
}

int guard_trial_report(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct report_request), await_disk};
    const Ovd__Verdict *verdict = in->message->report_verdict;
    struct client *client = in->client;
    struct guard_call call;

    if (guard_call_decode(client->server->dispatcher, verdict->call, client->peer.uid, &call,
                          err) ||
        guard_verdict_record(client->server->dispatcher, client->serial, &call, verdict, err))
        return err->code;
    await_disk(request_new(in, &KIND));
    return 0;
}
