/*
 * Requests that ask what would serve a shape, and why. `explain` asks planners and the cache, but
 * compiles no kernel and denies nothing. `warm` also compiles and tries, but runs no call.
 */
#include <stdlib.h>

#include "daemon/dispatch/route.h"
#include "daemon/dispatch/trial_queue.h"
#include "daemon/monitor/monitor.h"
#include "daemon/policy/to_proto.h"
#include "daemon/requests/handlers.h"
#include "daemon/requests/supposition.h"

struct explain {
    struct request request;
    struct known_call *known;
    bool eventually, wait;
    struct supposition *supposition; /* NULL for the policy in force */
};

/* Like `decide`, but under the request's supposition, if it has one. */
static void decide_supposing(const struct explain *explain, struct decision *decision)
{
    const struct supposition *supposition = explain->supposition;
    struct known_call *known = explain->known;
    struct policy_match real = known_call_match(known);

    if (supposition)
        known->match = (struct policy_match){supposition->rule, &supposition->settings};
    known->supposed = supposition != NULL;
    decide(known, explain->request.started_ns, decision);
    known->supposed = false;
    known->match = real;
}

static Ovd__Candidate describe_candidate(const struct decision *decision, size_t index)
{
    Ovd__Candidate message = OVD__CANDIDATE__INIT;

    message.name = "reference";
    message.state = "ready";
    if (index == decision->count)
        return message;

    struct call_candidate *candidate = decision->candidates[index];
    const char *reason = choose_reason(&decision->statuses[index]);
    message.name = (char *)candidate->override->name;
    message.state = (char *)choose_state_name(decision->statuses[index].state);
    message.reason = (char *)(reason ? reason : "");
    message.detail = (char *)decision->details[index];
    message.denial = candidate->denial;
    message.variant = candidate->variant ? candidate->variant->hash : "";
    message.proof = candidate->variant ? trial_queue_proof(candidate) : NULL;
    return message;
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
    if (as_if_proven && decision->choice.advance != CHOICE_NONE) {
        decision->statuses[decision->choice.advance].state = CANDIDATE_READY;
        decision->choice = choose(decision->statuses, decision->count, decision->reference_only);
    }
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

    decide_supposing(explain, &decision);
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

/* Makes the request for the message's shape. NULL on failure. */
static struct explain *new_explain(const struct incoming *in, const struct request_kind *kind,
                                   const Ovd__Explain *message, struct error *err)
{
    const struct client *asker = in->client;
    struct dispatcher *dispatcher = asker->server->dispatcher;
    uid_t user = message->user_case ? message->uid : asker->peer.uid;
    const struct device *device;
    const struct op *op;
    struct call call;

    if ((user != asker->peer.uid && client_check_privilege(asker, "ask for another user", err)) ||
        op_find(message->op, &op, err) ||
        shape_example(op, message->keys, message->n_keys, &call, err) ||
        machine_find_device(&dispatcher->machine, message->device, &device, err))
        return NULL;

    struct explain *explain = request_new(in, kind);
    explain->known = known_call_get(dispatcher, &call, device, user);
    return explain;
}

int explain_begin(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct explain), resume, release};
    const Ovd__Explain *message = in->message->explain;
    struct supposition *supposition;
    const struct op *op;

    if (op_find(message->op, &op, err))
        return guard_explain_begin(in, err);
    if (supposition_read(in->client, message->suppose, op, &supposition, err))
        return err->code;

    struct explain *explain = new_explain(in, &KIND, message, err);
    if (!explain) {
        free(supposition);
        return err->code;
    }
    explain->eventually = message->eventually;
    explain->supposition = supposition;
    resume(&explain->request);
    return 0;
}

int explain_warm(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct explain), resume_warming, release};
    const Ovd__Warm *message = in->message->warm;

    if (!message->shape)
        return error_set(err, ERR_INVALID, "the request to warm has no shape");

    struct explain *explain = new_explain(in, &KIND, message->shape, err);
    if (!explain)
        return err->code;
    explain->wait = message->wait;
    resume_warming(&explain->request);
    return 0;
}
