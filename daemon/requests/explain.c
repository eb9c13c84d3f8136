/*
 * Requests that ask what would serve a shape, and why. `explain` asks planners and the cache, but
 * compiles no kernel and denies nothing. `warm` also compiles and tries, as a call would, but runs
 * nothing.
 */
#include <stdlib.h>

#include "daemon/dispatch/route.h"
#include "daemon/dispatch/trial_queue.h"
#include "daemon/monitor/monitor.h"
#include "daemon/policy/to_proto.h"
#include "daemon/requests/handlers.h"
#include "daemon/requests/suppose.h"

struct explain {
    struct request request;
    struct known_call *known;
    bool eventually, wait;
    struct supposition *supposition; /* NULL for the policy in force */
};

static Ovd__Candidate describe_candidate(const struct decision *decision, size_t index)
{
    static const char *const STATES[] = {
        [CANDIDATE_PREPARING] = "pending",   [CANDIDATE_UNSUPPORTED] = "unsupported",
        [CANDIDATE_DENIED] = "denied",       [CANDIDATE_NEW] = "new",
        [CANDIDATE_COMPILING] = "compiling", [CANDIDATE_STALLED] = "pending",
        [CANDIDATE_UNTRIED] = "untried",     [CANDIDATE_ON_TRIAL] = "trial",
        [CANDIDATE_READY] = "ready",         [CANDIDATE_BLOCKED] = "pending",
    };
    Ovd__Candidate message = OVD__CANDIDATE__INIT;

    message.name = "reference";
    message.state = "ready";
    if (index == decision->count)
        return message;

    struct call_candidate *candidate = decision->candidates[index];
    const char *reason = choose_reason(&decision->statuses[index]);
    message.name = (char *)candidate->override->name;
    message.state = (char *)STATES[decision->statuses[index].state];
    message.reason = (char *)(reason ? reason : "");
    message.detail = (char *)decision->details[index];
    message.denial = candidate->denial;
    message.variant = candidate->variant ? candidate->variant->hash : "";
    message.proof = candidate->variant ? trial_queue_proof(candidate) : NULL;
    return message;
}

static void assume_proven(struct decision *decision)
{
    if (decision->choice.advance == CHOICE_NONE)
        return;
    decision->statuses[decision->choice.advance].state = CANDIDATE_READY;
    decision->choice = choose(decision->statuses, decision->count, decision->reference_only);
}

static void reply(struct explain *explain, struct decision *decision, bool as_if_proven)
{
    Ovd__Candidate candidates[REGISTRY_MAX_OVERRIDES + 1], *list[REGISTRY_MAX_OVERRIDES + 1];
    Ovd__Explanation message = OVD__EXPLANATION__INIT;
    Ovd__Settings settings = to_proto_settings(decision->match.settings);
    struct proto_shape shape;
    struct outcome outcome;

    for (size_t i = 0; i <= decision->count; i++) {
        candidates[i] = describe_candidate(decision, i);
        list[i] = &candidates[i];
    }
    if (as_if_proven)
        assume_proven(decision);
    decide_outcome(decision, &outcome);

    Ovd__Outcome outcome_message = decide_message(&outcome, explain->known->device);
    struct route route = route_of(decision, explain->known->user);
    message.outcome = &outcome_message;
    message.route = route.name;
    message.route_detail = route.why;
    message.settings = &settings;
    message.n_shape = to_proto_shape(&shape, &explain->known->shape);
    message.shape = shape.list;
    message.n_candidates = decision->count + 1;
    message.candidates = list;
    request_reply(&explain->request, REPLY(EXPLANATION, explanation, &message), -1);
}

static void resume(struct request *request)
{
    struct explain *explain = (struct explain *)request;
    uint64_t until_ns = request->client->channel ? request_wait_limit_ns(request) : 0;
    struct decision decision;
    bool waiting = false;

    suppose_decide(explain->supposition, explain->known, request->started_ns, &decision);
    for (size_t i = 0; i < decision.count && clock_now_ns() < until_ns; i++) {
        if (decision.statuses[i].state == CANDIDATE_PREPARING) {
            call_candidate_prepare(decision.candidates[i], false);
            waiting = true;
        }
    }
    /* If a real call would wait for the compile and the trial, answer as if both had passed. */
    if (waiting)
        request_wait(request, until_ns);
    else if (!request_awaits_store(request))
        reply(explain, &decision,
              explain->eventually || decision.match.settings->first_call == FIRST_CALL_WAIT);
}

static void resume_warming(struct request *request)
{
    struct explain *explain = (struct explain *)request;
    uint64_t until_ns = request->client->channel ? request_wait_limit_ns(request) : 0;
    struct decision decision;
    struct outcome outcome;

    decide_and_start(explain->known, request->started_ns, PREFERENCES_NONE, &decision);
    if (explain->wait && clock_now_ns() < until_ns &&
        (decision.choice.prepare != CHOICE_NONE || decision.choice.advance != CHOICE_NONE)) {
        request_wait(request, until_ns);
    } else if (!request_awaits_store(request)) {
        int serves = decision.choice.serves;

        decide_outcome(&decision, &outcome);
        activity_record(&monitor_of(request->client)->activity, &explain->known->shape,
                        &(struct activity_usage){
                            outcome.served_by, outcome.reason,
                            serves == CHOICE_NONE ? "" : decision.candidates[serves]->class_id});
        reply(explain, &decision, false);
    }
}

static void release(struct request *request)
{
    struct explain *explain = (struct explain *)request;

    known_call_release(explain->known);
    free(explain->supposition);
}

/* After success the caller must release *known. */
static int find_known_call(const struct client *asker, const Ovd__Explain *message,
                           struct known_call **known, struct error *err)
{
    struct dispatcher *dispatcher = asker->server->dispatcher;
    uid_t user = message->user_case ? message->uid : asker->peer.uid;
    const struct device *device;
    const struct op *op;
    struct call call;

    if ((user != asker->peer.uid && client_check_privilege(asker, "ask for another user", err)) ||
        op_find(message->op, &op, err) ||
        shape_example(op, message->keys, message->n_keys, &call, err) ||
        machine_find_device(&dispatcher->machine, message->device, &device, err))
        return err->code;
    *known = known_call_get(dispatcher, &call, device, user);
    return 0;
}

int explain_begin(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct explain), resume, release};
    struct dispatcher *dispatcher = in->client->server->dispatcher;
    const Ovd__Explain *message = in->message->explain;
    struct supposition *supposition = NULL;
    struct known_call *known = NULL;

    /* A supposition needs privilege, as it can run planners that the policy keeps out. */
    if (message->suppose &&
        (client_check_privilege(in->client, "suppose another policy", err) ||
         suppose_read(message->suppose, dispatcher_registry(dispatcher), &supposition, err)))
        return err->code;
    if (find_known_call(in->client, message, &known, err)) {
        free(supposition);
        return err->code;
    }

    struct explain *explain = request_new(in, &KIND);
    explain->known = known;
    explain->eventually = message->eventually;
    explain->supposition = supposition;
    resume(&explain->request);
    return 0;
}

int explain_warm(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct explain), resume_warming, release};
    const Ovd__Warm *message = in->message->warm;
    struct known_call *known = NULL;

    if (!message->shape)
        return error_set(err, ERR_INVALID, "the request to warm has no shape");
    if (find_known_call(in->client, message->shape, &known, err))
        return err->code;

    struct explain *explain = request_new(in, &KIND);
    explain->known = known;
    explain->wait = message->wait;
    resume_warming(&explain->request);
    return 0;
}
