/* A request for a lease: what is to serve one exact call, how it is to run, and with what code. */
#include <stdlib.h>
#include <sys/param.h>

#include "base/alloc.h"
#include "daemon/dispatch/decode.h"
#include "daemon/dispatch/route.h"
#include "daemon/monitor/ledger_snapshot.h"
#include "daemon/monitor/monitor.h"
#include "daemon/policy/to_proto.h"
#include "daemon/requests/handlers.h"
#include "daemon/requests/wait_deadline.h"
#include "proto/reason.h"

#define MAX_UNWANTED REGISTRY_MAX_OVERRIDES
#define PROOF_WAIT_MS 500
#define RECHECK_PENDING_MS 100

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

/* Denials end by time(), which may lag this clock, so the result has a floor to avoid a spin. */
static uint32_t ms_until(int64_t expires)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    int64_t ms = (expires - now.tv_sec) * 1000 - now.tv_nsec / (int64_t)NS_PER_MS;
    if (ms < RECHECK_PENDING_MS)
        return RECHECK_PENDING_MS;
    return ms < UINT32_MAX ? (uint32_t)ms : UINT32_MAX;
}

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
            return RECHECK_PENDING_MS;
        if (expires && (!soonest || expires < soonest))
            soonest = expires;
    }
    return soonest ? ms_until(soonest) : 0;
}

static void send_lease(struct lease_request *ask, Ovd__Lease lease, struct outcome *outcome, int fd)
{
    struct dispatcher *dispatcher = ask->known->dispatcher;
    Ovd__Outcome message = decide_message(outcome, ask->known->device);
    struct activity_row *row = activity_record(
        &monitor_of(ask->request.client)->activity, &ask->known->shape,
        &(struct activity_usage){outcome->served_by, outcome->reason, lease.class_id});
    char keys[SHAPE_TEXT_BYTES];

    if (!row->first_lease_ns)
        row->first_lease_ns = ask->request.started_ns;
    lease.outcome = &message;
    lease.shape_class = shape_format(&row->class, keys);
    lease.decline_id = *lease.class_id ? "" : row->id;
    lease.generation = atomic_load(dispatcher->generation.number);
    request_reply(&ask->request, REPLY(LEASE, lease, &lease), fd);
    if (*outcome->denial)
        denylist_count_hit(&dispatcher->denylist, outcome->denial);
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
    if (!*outcome->detail)
        text_copy(outcome->detail, sizeof outcome->detail, route->why);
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

static bool holds_lease(const struct client *client, const char *class_id)
{
    struct ledger_snapshot snapshot = ledger_snapshot_read(client->ledger);
    bool holds = false;

    for (size_t i = 0; !holds && i < snapshot.count; i++)
        holds = snapshot.list[i].leased_shapes && strcmp(snapshot.list[i].class_id, class_id) == 0;
    free(snapshot.list);
    return holds;
}

/*
 * Sets the outcome, and gives the route. On a GPU in exclusive-process mode an isolated call is
 * declined: no executor could start beside the caller, and each call would pay to find that out.
 */
static struct route route_for(const struct lease_request *ask, const struct decision *decision,
                              struct outcome *outcome)
{
    struct route route = route_of(decision, ask->request.client->peer.uid);

    decide_outcome(decision, outcome);
    if (route.provisional &&
        holds_lease(ask->request.client, decision->candidates[decision->choice.serves]->class_id))
        return (struct route){ROUTE_LEASED, "leased", .suspect = route.suspect};
    if (route.kind != ROUTE_ISOLATED || !ask->known->device->is_exclusive)
        return route;
    decide_fall_back(outcome, decision->candidates[decision->choice.serves]->override,
                     REASON_UNSUPPORTED,
                     "it must run isolated, and the GPU is in exclusive-process mode", "");
    return (struct route){ROUTE_DECLINED, "declined", .expires = route.expires};
}

/*
 * True while a lease waits for a new proof to reach the disk. If this daemon died first, the next
 * would ignore a fault in the lease, as it reports faults only for proven classes. On a GPU, a
 * caller that did not ask to wait is not held up.
 */
static bool awaits_proof(struct lease_request *ask)
{
    const struct dispatcher *dispatcher = ask->known->dispatcher;
    struct request *request = &ask->request;
    uint64_t now_ns = clock_now_ns();

    if (!store_busy_until_ns(dispatcher->proofs) ||
        (!ask->wait && dispatcher->machine.backend != BACKEND_HOST))
        return false;
    if (!ask->proof_until_ns)
        ask->proof_until_ns =
            MIN(now_ns + PROOF_WAIT_MS * NS_PER_MS, request_wait_limit_ns(request));
    if (now_ns >= ask->proof_until_ns)
        return false;
    request_wait(request, ask->proof_until_ns);
    return true;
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
        wait = (struct wait_deadline){MIN(request_wait_limit_ns(request),
                                          request->started_ns + RECHECK_PENDING_MS * NS_PER_MS),
                                      true};
    if (clock_now_ns() < wait.until_ns) {
        request_wait(request, wait.until_ns);
        return;
    }

    struct route route = route_for(ask, &decision, &outcome);
    if ((*outcome.denial || route.reported) && request_awaits_store(request))
        return;
    if (route.kind == ROUTE_LEASED && awaits_proof(ask))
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
