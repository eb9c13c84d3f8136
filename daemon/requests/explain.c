/*
 * What would serve a shape, and why. Explaining asks planners and the cache, but compiles and
 * denies nothing. Warming first does all that a call would, but run.
 */
#include <stdlib.h>

#include "daemon/dispatch/route.h"
#include "daemon/dispatch/trial_queue.h"
#include "daemon/policy/wire.h"
#include "daemon/requests/suppose.h"
#include "daemon/server/request.h"

struct explain {
    struct request request;
    struct entry *entry;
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

    struct attempt *attempt = decision->attempts[index];
    const char *reason = choose_reason(&decision->candidates[index]);
    message.name = (char *)attempt_override(attempt)->name;
    message.state = (char *)STATES[decision->candidates[index].state];
    message.reason = (char *)(reason ? reason : "");
    message.detail = (char *)decision->details[index];
    message.denial = attempt->denial;
    message.variant = attempt->variant ? attempt->variant->hash : "";
    message.proof = attempt->variant ? proving_proof(attempt) : NULL;
    return message;
}

static void assume_proven(struct decision *decision)
{
    if (decision->choice.advance == CHOICE_NONE)
        return;
    decision->candidates[decision->choice.advance].state = CANDIDATE_READY;
    decision->choice = choose(decision->candidates, decision->count, decision->reference_only);
}

static void reply(struct explain *explain, struct decision *decision, bool as_if_proven)
{
    Ovd__Candidate candidates[REGISTRY_MAX_OVERRIDES + 1], *list[REGISTRY_MAX_OVERRIDES + 1];
    Ovd__Explanation message = OVD__EXPLANATION__INIT;
    Ovd__Settings settings = wire_settings(decision->match.settings);
    struct wire_shape shape;
    struct outcome outcome;

    for (size_t i = 0; i <= decision->count; i++) {
        candidates[i] = describe_candidate(decision, i);
        list[i] = &candidates[i];
    }
    if (as_if_proven)
        assume_proven(decision);
    decide_outcome(decision, &outcome);

    Ovd__Outcome outcome_message = decide_message(&outcome, explain->entry->device);
    struct route route = route_of(decision, explain->entry->user);
    message.outcome = &outcome_message;
    message.route = route.name;
    message.route_detail = route.why;
    message.settings = &settings;
    message.n_shape = wire_shape(&shape, &explain->entry->shape);
    message.shape = shape.list;
    message.n_candidates = decision->count + 1;
    message.candidates = list;
    request_reply(&explain->request, REPLY(EXPLANATION, explanation, &message), -1);
}

static void resume(struct request *request)
{
    struct explain *explain = (struct explain *)request;
    uint64_t until_ns = request->client->channel ? request_last_call_ns(request) : 0;
    struct decision decision;
    bool waiting = false;

    suppose_decide(explain->supposition, explain->entry, request->started_ns, &decision);
    for (size_t i = 0; i < decision.count && clock_now_ns() < until_ns; i++) {
        if (decision.candidates[i].state == CANDIDATE_PREPARING) {
            attempt_prepare(decision.attempts[i], false);
            waiting = true;
        }
    }
    /* A call that would wait for a compile and a trial gets that override, if all goes well. */
    if (waiting)
        request_wait(request, until_ns);
    else if (!request_awaits_store(request))
        reply(explain, &decision,
              explain->eventually || decision.match.settings->first_call == FIRST_CALL_WAIT);
}

static void resume_warming(struct request *request)
{
    struct explain *explain = (struct explain *)request;
    uint64_t until_ns = request->client->channel ? request_last_call_ns(request) : 0;
    struct decision decision;
    struct outcome outcome;

    decide_and_start(explain->entry, request->started_ns, PREFERENCES_NONE, &decision);
    if (explain->wait && clock_now_ns() < until_ns &&
        (decision.choice.prepare != CHOICE_NONE || decision.choice.advance != CHOICE_NONE)) {
        request_wait(request, until_ns);
    } else if (!request_awaits_store(request)) {
        int serves = decision.choice.serves;

        decide_outcome(&decision, &outcome);
        activity_record(
            &request->client->daemon->activity, &explain->entry->shape,
            &(struct usage){outcome.served_by, outcome.reason,
                            serves == CHOICE_NONE ? "" : decision.attempts[serves]->class_id});
        reply(explain, &decision, false);
    }
}

static void release(struct request *request)
{
    struct explain *explain = (struct explain *)request;

    entry_release(explain->entry);
    free(explain->supposition);
}

/* After success the caller must entry_release it. */
static int find_entry(const struct client *asker, const Ovd__Explain *message, struct entry **entry,
                      struct error *err)
{
    struct dispatcher *dispatcher = &asker->daemon->dispatcher;
    uid_t user = message->user_case ? message->uid : asker->peer.uid;
    const struct device *device;
    const struct op *op;
    struct call call;

    if ((user != asker->peer.uid && client_check_privilege(asker, "ask for another user", err)) ||
        op_find(message->op, &op, err) ||
        shape_example(op, message->keys, message->n_keys, &call, err) ||
        machine_find_device(&dispatcher->machine, message->device, &device, err))
        return err->code;
    *entry = entry_get(dispatcher, &call, device, user);
    return 0;
}

int explain_begin(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct explain), resume, release};
    struct dispatcher *dispatcher = &in->client->daemon->dispatcher;
    const Ovd__Explain *message = in->message->explain;
    struct supposition *supposition = NULL;
    struct entry *entry = NULL;

    /* It would run the planners of overrides that the policy keeps out. */
    if (message->suppose &&
        (client_check_privilege(in->client, "suppose another policy", err) ||
         suppose_read(message->suppose, dispatcher_registry(dispatcher), &supposition, err)))
        return err->code;
    if (find_entry(in->client, message, &entry, err)) {
        free(supposition);
        return err->code;
    }

    struct explain *explain = request_new(in, &KIND);
    explain->entry = entry;
    explain->eventually = message->eventually;
    explain->supposition = supposition;
    resume(&explain->request);
    return 0;
}

int explain_warm(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct explain), resume_warming, release};
    const Ovd__Warm *message = in->message->warm;
    struct entry *entry = NULL;

    if (!message->shape)
        return error_set(err, ERR_INVALID, "the request to warm has no shape");
    if (find_entry(in->client, message->shape, &entry, err))
        return err->code;

    struct explain *explain = request_new(in, &KIND);
    explain->entry = entry;
    explain->wait = message->wait;
    resume_warming(&explain->request);
    return 0;
}
