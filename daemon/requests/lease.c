/* A request for a lease: what is to serve one exact call, how it is to run, and with what code. */
#include <stdlib.h>
#include <sys/param.h>

#include "base/alloc.h"
#include "daemon/dispatch/decode.h"
#include "daemon/dispatch/route.h"
#include "daemon/monitor/monitor.h"
#include "daemon/policy/to_proto.h"
#include "daemon/requests/handlers.h"
#include "daemon/requests/lease_reply.h"
#include "daemon/requests/wait_deadline.h"
#include "proto/reason.h"

#define MAX_UNWANTED REGISTRY_MAX_OVERRIDES

/*
 * How long `wait_briefly` waits. It counts from the first lease request for the class, so that
 * later calls and other ranks add no more waiting.
 */
#define BRIEF_WAIT_MS 4000

struct lease_request {
    struct request request;
    struct known_call *known;
    struct preferences preferences;
    bool wait;
    uint64_t proof_until_ns; /* 0 until it first waits for a proof to be written */
    uint64_t brief_until_ns; /* 0 unless it asked to wait briefly */
    Ovd__Operand operands[OVD_MAX_OPERANDS], *operand_list[OVD_MAX_OPERANDS];
    size_t operand_count;
};

/*
 * When the client should ask again, or 0 for never. A better candidate can become ready with no
 * change of generation: when it is proven, or when its denial or fault report ends.
 */
static uint32_t recheck_ms(const struct decision *decision, const struct route *route)
{
    int64_t soonest = route->expires;

    for (size_t i = 0; i < decision->count; i++) {
        const struct call_candidate *candidate = decision->candidates[i];
        const char *reason = choose_reason(&decision->statuses[i]);
        int64_t expires = candidate->denied ? candidate->brief.expires : 0;

        if (!reason || strcmp(reason, REASON_UNWANTED) == 0)
            break;
        if (strcmp(reason, REASON_PENDING) == 0)
            return LEASE_RECHECK_PENDING_MS;
        if (expires && (!soonest || expires < soonest))
            soonest = expires;
    }
    return soonest ? lease_reply_ms_until(soonest) : 0;
}

static void send_lease(struct lease_request *ask, Ovd__Lease lease, struct outcome *outcome, int fd)
{
    struct known_call *known = ask->known;
    Ovd__Settings settings = to_proto_settings(known_call_match(known).settings);

    lease.settings = &settings;
    lease_reply_send(&ask->request, lease, &known->shape, known->device, outcome, fd);
}

static void grant(struct lease_request *ask, Ovd__Lease lease, struct outcome *outcome,
                  const struct call_candidate *candidate)
{
    struct known_call *known = ask->known;
    struct proto_launches launches;
    double scalars[OVD_MAX_SCALARS];

    lease.n_scalars = (size_t)known->shape.op->scalar_count;
    lease.scalars = scalars;
    for (size_t i = 0; i < lease.n_scalars; i++)
        scalars[i] = known->problem.scalars[i].value;
    lease.workspace_bytes = (uint64_t)candidate->plan->workspace_bytes;
    lease.n_launches = to_proto_launches(&launches, candidate->plan);
    lease.launches = launches.list;
    known->dispatcher->counters.leases++;
    send_lease(ask, lease, outcome, candidate->variant->code.fd);
}

static void serve(struct lease_request *ask, Ovd__Lease lease, struct outcome *outcome,
                  const struct decision *decision, const struct route *route)
{
    struct call_candidate *candidate = decision->candidates[decision->choice.serves];

    lease.class_id = candidate->class_id;
    lease.variant = candidate->variant->hash;
    lease.n_operands = ask->operand_count;
    lease.operands = ask->operand_list;
    lease.launch_timeout_ms = decision->match.settings->launch_timeout_ms;
    lease.suspect = route->suspect;
    if (route->kind == ROUTE_LEASED) {
        grant(ask, lease, outcome, candidate);
        return;
    }
    send_lease(ask, lease, outcome, -1);
    executor_warm(&ask->known->dispatcher->executors[ask->known->device->index]);
}

static void decline_as_asked(struct lease_request *ask)
{
    Ovd__Lease lease = OVD__LEASE__INIT;
    struct outcome outcome = {0};

    lease.route = "declined";
    decide_fall_back(&outcome, NULL, REASON_POLICY, DECODE_ASKED_FOR_REFERENCE, "");
    send_lease(ask, lease, &outcome, -1);
}

/* Whether a candidate that is ahead of the one that serves, if any does, has this state. */
static bool is_any_ahead_in(const struct decision *decision, enum candidate_state state)
{
    for (int i = 0; i < (int)decision->count && i != decision->choice.serves; i++) {
        if (decision->statuses[i].state == state)
            return true;
    }
    return false;
}

/* Sets the outcome, and gives the route. */
static struct route route_for(const struct lease_request *ask, const struct decision *decision,
                              struct outcome *outcome)
{
    const struct client *client = ask->request.client;
    struct route route = route_of(decision, client->peer.uid);

    decide_outcome(decision, outcome);
    if (route.kind != ROUTE_ISOLATED)
        return route;

    const struct call_candidate *candidate = decision->candidates[decision->choice.serves];
    return lease_reply_isolate(client, route, candidate->override, candidate->class_id,
                               ask->known->device, outcome);
}

/* Decides afresh each time, so that the answer and the generation sent with it always agree. */
static void resume(struct request *request)
{
    struct lease_request *ask = (struct lease_request *)request;
    Ovd__Lease lease = OVD__LEASE__INIT;
    struct decision decision;
    struct outcome outcome;

    if (!request->client->channel) {
        request_fail_late(request);
        return;
    }
    decide_and_start(ask->known, request->started_ns, ask->preferences, &decision);

    struct wait_deadline wait =
        wait_deadline_of(request, &decision, ask->wait, ask->brief_until_ns);
    bool is_idle = decision.choice.prepare == CHOICE_NONE && decision.choice.advance == CHOICE_NONE;
    bool is_stalled = is_any_ahead_in(&decision, CANDIDATE_STALLED);

    /* After a backoff, tell the client to keep waiting: its next request starts the retry. */
    if (is_idle && is_stalled && ask->wait)
        wait =
            (struct wait_deadline){MIN(request_wait_limit_ns(request),
                                       request->started_ns + LEASE_RECHECK_PENDING_MS * NS_PER_MS),
                                   true};
    if (clock_now_ns() < wait.until_ns) {
        request_wait(request, wait.until_ns);
        return;
    }

    struct route route = route_for(ask, &decision, &outcome);
    if ((*outcome.denial || route.reported) && request_awaits_store(request))
        return;
    if (route.kind == ROUTE_LEASED &&
        lease_reply_awaits_proof(request, ask->wait, &ask->proof_until_ns))
        return;
    lease.route = route.name;
    lease.waiting = wait.for_proof;
    lease.blocked = is_idle && !is_stalled && is_any_ahead_in(&decision, CANDIDATE_BLOCKED);
    lease.recheck_ms = recheck_ms(&decision, &route);
    if (route.kind == ROUTE_DECLINED)
        send_lease(ask, lease, &outcome, -1);
    else
        serve(ask, lease, &outcome, &decision, &route);
}

static void release(struct request *request)
{
    struct lease_request *ask = (struct lease_request *)request;

    for (size_t i = 0; i < ask->preferences.unwanted_count; i++)
        free(ask->preferences.unwanted[i]);
    free(ask->preferences.unwanted);
    free(ask->preferences.only);
    known_call_release(ask->known);
}

/* `message` has been decoded, so each of its tensors is a different operand. */
static void list_operands(struct lease_request *ask, const Ovd__Run *message)
{
    const struct op *op = ask->known->shape.op;

    ask->operand_count = message->n_tensors;
    for (size_t i = 0; i < message->n_tensors; i++) {
        Ovd__Operand *operand = ask->operand_list[i] = &ask->operands[i];
        int index = op_operand_index(op, message->tensors[i]->name);

        ovd__operand__init(operand);
        operand->index = (uint32_t)index;
        operand->output = op->operands[index].output;
        operand->updated = op_updates(op, &ask->known->problem, index);
        operand->in_place = (uint32_t)ask->known->problem.operands[index].in_place;
    }
}

static struct preferences preferences_of(const Ovd__AskLease *message)
{
    char **names = alloc_zeroed(message->n_unwanted, sizeof *names);

    for (size_t i = 0; i < message->n_unwanted; i++)
        names[i] = alloc_string(message->unwanted[i]);
    return (struct preferences){names, message->n_unwanted,
                                *message->only ? alloc_string(message->only) : NULL,
                                message->repeatable, .holds_context = true};
}

static uint64_t brief_until_ns(const struct lease_request *ask)
{
    const struct activity_row *row =
        activity_find(&monitor_of(ask->request.client)->activity, &ask->known->shape);

    return (row && row->first_lease_ns ? row->first_lease_ns : ask->request.started_ns) +
           BRIEF_WAIT_MS * NS_PER_MS;
}

int lease_ask(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct lease_request), resume, release};
    struct dispatcher *dispatcher = in->client->server->dispatcher;
    const Ovd__AskLease *message = in->message->ask_lease;
    struct decoded_run decoded;

    if (!in->client->token)
        return error_set(err, ERR_INVALID, "a client must enrol before it asks for a lease");
    if (message->guard)
        return guard_lease_ask(in, err);
    if (!message->call)
        return error_set(err, ERR_INVALID, "the request for a lease has no call");
    if (message->n_unwanted > MAX_UNWANTED)
        return error_set(err, ERR_LIMIT, "%zu unwanted overrides is over the limit of %d",
                         message->n_unwanted, MAX_UNWANTED);
    if (decode_without_buffers(&dispatcher->machine, message->call, &decoded, err))
        return err->code;

    struct lease_request *ask = request_new(in, &KIND);
    ask->known = known_call_get(dispatcher, &decoded.call, decoded.device, in->client->peer.uid);
    ask->preferences = preferences_of(message);
    ask->brief_until_ns = message->wait_briefly ? brief_until_ns(ask) : 0;
    ask->wait = message->call->wait;
    list_operands(ask, message->call);
    if (message->call->reference)
        decline_as_asked(ask);
    else
        resume(&ask->request);
    return 0;
}
