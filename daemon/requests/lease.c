/* A request for a lease: what is to serve one exact call, how it is to run, and with what code. */
#include <stdlib.h>
#include <sys/param.h>

#include "base/alloc.h"
#include "daemon/dispatch/decode.h"
#include "daemon/dispatch/route.h"
#include "daemon/policy/wire.h"
#include "daemon/requests/wait_deadline.h"
#include "proto/reason.h"

#define MAX_UNWANTED REGISTRY_MAX_OVERRIDES
#define PROOF_WAIT_MS 500
#define RECHECK_PENDING_MS 100

/* Counted from a class's first request, so that its later calls and other ranks add nothing. */
#define BRIEF_WAIT_MS 4000

struct asking {
    struct request request;
    struct entry *entry;
    struct preferences preferences;
    bool wait;
    uint64_t proof_until_ns; /* 0 until it first waits for a proof to be written */
    uint64_t brief_until_ns; /* 0 unless it asked to wait briefly */
    Ovd__Operand operands[OVD_MAX_OPERANDS], *operand_list[OVD_MAX_OPERANDS];
    size_t operand_count;
};

/* Denials end by time(), which may lag this clock a little, so a recheck never comes at once. */
static uint32_t ms_until(int64_t expires)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    int64_t ms = (expires - now.tv_sec) * 1000 - now.tv_nsec / (int64_t)NS_PER_MS;
    if (ms < RECHECK_PENDING_MS)
        return RECHECK_PENDING_MS;
    return ms < UINT32_MAX ? (uint32_t)ms : UINT32_MAX;
}

/* The generation does not change for a new proof or for the end of a denial's time. */
static uint32_t recheck_ms(const struct decision *decision)
{
    int64_t soonest = 0;

    for (size_t i = 0; i < decision->count; i++) {
        const struct attempt *attempt = decision->attempts[i];
        const char *reason = choose_reason(&decision->candidates[i]);
        int64_t expires = attempt->denied ? attempt->verdict.expires : 0;

        if (!reason || strcmp(reason, REASON_UNWANTED) == 0)
            break;
        if (strcmp(reason, REASON_PENDING) == 0)
            return RECHECK_PENDING_MS;
        if (expires && (!soonest || expires < soonest))
            soonest = expires;
    }
    return soonest ? ms_until(soonest) : 0;
}

static void send_lease(struct asking *asking, Ovd__Lease lease, struct outcome *outcome, int fd)
{
    struct dispatcher *dispatcher = asking->entry->dispatcher;
    Ovd__Outcome message = decide_message(outcome, asking->entry->device);
    struct activity_row *row =
        activity_record(&asking->request.client->daemon->activity, &asking->entry->shape,
                        &(struct usage){outcome->served_by, outcome->reason, lease.class_id});
    char keys[SHAPE_TEXT_BYTES];

    if (!row->first_lease_ns)
        row->first_lease_ns = asking->request.started_ns;
    lease.outcome = &message;
    lease.shape_class = shape_format(&row->class, keys);
    lease.decline_id = *lease.class_id ? "" : row->id;
    lease.generation = atomic_load(dispatcher->generation.number);
    request_reply(&asking->request, REPLY(LEASE, lease, &lease), fd);
    if (*outcome->denial)
        denylist_count_hit(&dispatcher->denylist, outcome->denial);
}

static void isolate(struct asking *asking, Ovd__Lease lease, struct outcome *outcome,
                    const char *why)
{
    struct entry *entry = asking->entry;

    if (!*outcome->detail)
        text_copy(outcome->detail, sizeof outcome->detail, why);
    send_lease(asking, lease, outcome, -1);
    executor_warm(&entry->dispatcher->executors[entry->device->index]);
}

static void grant(struct asking *asking, Ovd__Lease lease, struct outcome *outcome,
                  const struct attempt *attempt)
{
    struct entry *entry = asking->entry;
    struct wire_launches launches;
    double scalars[OVD_MAX_SCALARS];

    lease.n_scalars = (size_t)entry->shape.op->scalar_count;
    lease.scalars = scalars;
    for (size_t i = 0; i < lease.n_scalars; i++)
        scalars[i] = entry->problem.scalars[i].value;
    lease.workspace_bytes = (uint64_t)attempt->plan->workspace_bytes;
    lease.n_launches = wire_launches(&launches, attempt->plan);
    lease.launches = launches.list;
    entry->dispatcher->counters.leases++;
    send_lease(asking, lease, outcome, attempt->variant->code.fd);
}

static void serve(struct asking *asking, Ovd__Lease lease, struct outcome *outcome,
                  const struct decision *decision, const struct route *route)
{
    struct attempt *attempt = decision->attempts[decision->choice.serves];

    lease.class_id = attempt->class_id;
    lease.variant = attempt->variant->hash;
    lease.n_operands = asking->operand_count;
    lease.operands = asking->operand_list;
    lease.launch_timeout_ms = decision->match.settings->launch_timeout_ms;
    if (route->kind == ROUTE_ISOLATED)
        isolate(asking, lease, outcome, route->why);
    else
        grant(asking, lease, outcome, attempt);
}

static void decline_as_asked(struct asking *asking)
{
    Ovd__Lease lease = OVD__LEASE__INIT;
    struct outcome outcome = {0};

    lease.route = "declined";
    decide_fall_back(&outcome, NULL, REASON_POLICY, DECODE_ASKED_FOR_REFERENCE, "");
    send_lease(asking, lease, &outcome, -1);
}

/* Whether a candidate that is ahead of the one that serves, if any does, has this state. */
static bool is_held_by(const struct decision *decision, enum candidate_state state)
{
    for (int i = 0; i < (int)decision->count && i != decision->choice.serves; i++) {
        if (decision->candidates[i].state == state)
            return true;
    }
    return false;
}

/* An executor could not start beside the caller, and each call would pay for finding that out. */
static struct route route_for(const struct asking *asking, const struct decision *decision,
                              struct outcome *outcome)
{
    struct route route = route_of(decision, asking->request.client->peer.uid);

    decide_outcome(decision, outcome);
    if (route.kind != ROUTE_ISOLATED || !asking->entry->device->is_exclusive)
        return route;
    decide_fall_back(outcome, attempt_override(decision->attempts[decision->choice.serves]),
                     REASON_UNSUPPORTED,
                     "it must run isolated, and the GPU is in exclusive-process mode", "");
    return (struct route){ROUTE_DECLINED, "declined"};
}

/*
 * The next daemon takes a fault's report only for a class whose proof it finds, so a lease waits
 * a moment for a new proof to reach the disk. A GPU's caller that will not wait is not held up.
 */
static bool awaits_proof(struct asking *asking)
{
    const struct dispatcher *dispatcher = asking->entry->dispatcher;
    struct request *request = &asking->request;
    uint64_t now_ns = clock_now_ns();

    if (!store_busy_until_ns(dispatcher->proofs) ||
        (!asking->wait && dispatcher->machine.backend != BACKEND_HOST))
        return false;
    if (!asking->proof_until_ns)
        asking->proof_until_ns =
            MIN(now_ns + PROOF_WAIT_MS * NS_PER_MS, request_last_call_ns(request));
    if (now_ns >= asking->proof_until_ns)
        return false;
    request_wait(request, asking->proof_until_ns);
    return true;
}

/* It decides afresh each time, so that an answer and its generation are of the same moment. */
static void resume(struct request *request)
{
    struct asking *asking = (struct asking *)request;
    Ovd__Lease lease = OVD__LEASE__INIT;
    struct decision decision;
    struct outcome outcome;

    if (!request->client->channel) {
        request_fail_late(request);
        return;
    }
    decide_and_start(asking->entry, request->started_ns, asking->preferences, &decision);

    struct patience patience =
        patience_of(request, &decision, asking->wait, asking->brief_until_ns);
    bool is_idle = decision.choice.prepare == CHOICE_NONE && decision.choice.advance == CHOICE_NONE;
    bool is_stalled = is_held_by(&decision, CANDIDATE_STALLED);

    /* The client asks again, and that sets off the next try. */
    if (is_idle && is_stalled && asking->wait)
        patience = (struct patience){MIN(request_last_call_ns(request),
                                         request->started_ns + RECHECK_PENDING_MS * NS_PER_MS),
                                     true};
    if (clock_now_ns() < patience.until_ns) {
        request_wait(request, patience.until_ns);
        return;
    }

    struct route route = route_for(asking, &decision, &outcome);
    if ((*outcome.denial || route.reported) && request_awaits_store(request))
        return;
    if (route.kind == ROUTE_LEASED && awaits_proof(asking))
        return;
    lease.route = route.name;
    lease.waiting = patience.for_verdict;
    lease.blocked = is_idle && !is_stalled && is_held_by(&decision, CANDIDATE_BLOCKED);
    lease.recheck_ms = recheck_ms(&decision);
    if (route.kind == ROUTE_DECLINED)
        send_lease(asking, lease, &outcome, -1);
    else
        serve(asking, lease, &outcome, &decision, &route);
}

static void release(struct request *request)
{
    struct asking *asking = (struct asking *)request;

    for (size_t i = 0; i < asking->preferences.unwanted_count; i++)
        free(asking->preferences.unwanted[i]);
    free(asking->preferences.unwanted);
    free(asking->preferences.only);
    entry_release(asking->entry);
}

/* `message` has been decoded, so each of its tensors is a different operand. */
static void list_operands(struct asking *asking, const Ovd__Run *message)
{
    const struct op *op = asking->entry->shape.op;

    asking->operand_count = message->n_tensors;
    for (size_t i = 0; i < message->n_tensors; i++) {
        Ovd__Operand *operand = asking->operand_list[i] = &asking->operands[i];
        int index = op_operand_index(op, message->tensors[i]->name);

        ovd__operand__init(operand);
        operand->index = (uint32_t)index;
        operand->output = op->operands[index].output;
        operand->updated = op_updates(op, &asking->entry->problem, index);
        operand->in_place = (uint32_t)asking->entry->problem.operands[index].in_place;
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

static uint64_t brief_until_ns(const struct asking *asking)
{
    const struct activity_row *row =
        activity_find(&asking->request.client->daemon->activity, &asking->entry->shape);

    return (row && row->first_lease_ns ? row->first_lease_ns : asking->request.started_ns) +
           BRIEF_WAIT_MS * NS_PER_MS;
}

int lease_ask(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct asking), resume, release};
    struct dispatcher *dispatcher = &in->client->daemon->dispatcher;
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

    struct asking *asking = request_new(in, &KIND);
    asking->entry = entry_get(dispatcher, &decoded.call, decoded.device, in->client->peer.uid);
    asking->preferences = preferences_of(message);
    asking->brief_until_ns = message->wait_briefly ? brief_until_ns(asking) : 0;
    asking->wait = message->call->wait;
    list_operands(asking, message->call);
    if (message->call->reference)
        decline_as_asked(asking);
    else
        resume(&asking->request);
    return 0;
}
