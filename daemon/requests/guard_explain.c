/* A request to explain a guard: the state of each class that the keys match, for one user. */
#include <stdlib.h>

#include "base/alloc.h"
#include "daemon/dispatch/guard_decide.h"
#include "daemon/dispatch/guard_search.h"
#include "daemon/monitor/monitor.h"
#include "daemon/policy/to_proto.h"
#include "daemon/requests/handlers.h"
#include "daemon/requests/supposition.h"
#include "kernels/contract/guard_name.h"

struct explained_class {
    struct guard_decision decision;
    Ovd__Candidate message;
    char keys[SHAPE_TEXT_BYTES];
};

struct guard_explain {
    struct request request;
    struct guard_search search;
    struct supposition *supposition; /* NULL for the policy in force */
    bool eventually;
};

/* The notes are the job's own, and those of all classes would not fit in a reply. */
static void drop_notes(Ovd__Proof *proof)
{
    for (size_t i = 0; proof && i < proof->n_ranges; i++) {
        if (*proof->ranges[i]->notes)
            *proof->ranges[i]->notes = '\0';
    }
}

static Ovd__Candidate *describe(const struct guard_call *call, struct explained_class *class)
{
    struct guard_decision *decision = &class->decision;
    struct outcome *outcome = &decision->outcome;
    Ovd__Candidate *message = &class->message;

    drop_notes(decision->proof);
    ovd__candidate__init(message);
    message->name = (char *)call->override.name;
    message->state = (char *)choose_state_name(decision->state);
    message->reason = outcome->reason;
    message->detail = decision->detail;
    message->denial = outcome->denial;
    message->variant = (char *)call->variant;
    message->proof = decision->proof;
    if (*call->variant) {
        struct shape shape = shape_class(&call->shape);
        message->shape_class = shape_format(&shape, class->keys);
    }
    return message;
}

/* Answers for the first class. If a real call would wait for its trial, takes that as passed. */
static void reply(struct guard_explain *explain, Ovd__Explanation message,
                  const struct guard_call *call, struct guard_decision first)
{
    struct dispatcher *dispatcher = explain->request.client->server->dispatcher;
    Ovd__Settings settings = guard_decide_settings(&first);
    struct proto_shape shape;

    if (choose_is_unproven(first.state) &&
        (explain->eventually || first.match.settings->first_call == FIRST_CALL_WAIT))
        guard_decide_serve(call, &first);

    Ovd__Outcome outcome = decide_message(&first.outcome, call->device);
    struct route route = guard_decide_route(dispatcher, call, &first);
    message.outcome = &outcome;
    message.route = route.name;
    message.route_detail = route.why;
    message.settings = &settings;
    message.n_shape = to_proto_shape(&shape, &explain->search.asked.shape);
    message.shape = shape.list;
    request_reply(&explain->request, REPLY(EXPLANATION, explanation, &message), -1);
}

static void resume(struct request *request)
{
    struct guard_explain *explain = (struct guard_explain *)request;
    struct dispatcher *dispatcher = request->client->server->dispatcher;
    const struct supposition *supposition = explain->supposition;
    struct guard_question question = {request->started_ns};
    Ovd__Candidate reference = OVD__CANDIDATE__INIT, *list[GUARD_SEARCH_MAX_CLASSES + 1];
    Ovd__Explanation message = OVD__EXPLANATION__INIT;
    struct policy_match supposed;

    if (request_awaits_store(request))
        return;
    if (supposition) {
        supposed = (struct policy_match){supposition->rule, &supposition->settings};
        question.suppose = &supposed;
    }

    struct guard_call *calls = alloc_zeroed(GUARD_SEARCH_MAX_CLASSES, sizeof *calls);
    struct explained_class *classes = alloc_zeroed(GUARD_SEARCH_MAX_CLASSES, sizeof *classes);
    size_t count = guard_search_run(dispatcher, &explain->search, calls);
    if (!count)
        calls[count++] = explain->search.asked;
    for (size_t i = 0; i < count; i++) {
        guard_decide(dispatcher, &calls[i], question, &classes[i].decision);
        list[i] = describe(&calls[i], &classes[i]);
    }
    reference.name = "reference";
    reference.state = "ready";
    list[count] = &reference;
    message.n_candidates = count + 1;
    message.candidates = list;
    reply(explain, message, &calls[0], classes[0].decision);
    for (size_t i = 0; i < count; i++)
        guard_decide_release(&classes[i].decision);
    free(classes);
    free(calls);
}

static void release(struct request *request)
{
    struct guard_explain *explain = (struct guard_explain *)request;

    matcher_clear_filter(&explain->search.pattern);
    free(explain->supposition);
}

/* Any name could be a guard's, so it takes some sign of one to tell that it is no typo. */
static bool names_a_guard(const struct client *asker, const char *name)
{
    const struct dispatcher *dispatcher = asker->server->dispatcher;

    if (activity_has_op(&monitor_of(asker)->activity, name))
        return true;
    return !guard_name_resembles_op(name) &&
           (guard_name_is_deliberate(name) ||
            policy_names_guard(live_policy_state(dispatcher->policy)->policy, name) ||
            denial_index_has_override(&dispatcher->denylist.index, name));
}

/* For a name that is no op's. */
static int find_guard(const struct client *asker, const char *text, const struct op **op,
                      struct error *err)
{
    if (!guard_name_explicit(text)) {
        if (guard_op_check_name(text, err) ||
            registry_find(dispatcher_registry(asker->server->dispatcher), text))
            return op_find(text, op, err);
        if (!names_a_guard(asker, text)) {
            op_find(text, op, err);
            return guard_name_suggest(text, err);
        }
    }
    return guard_op_find_for_user(guard_name_bare(text), asker->peer.uid, op, err);
}

/* The caller clears the search's pattern, even after a failure. */
static int read_search(const struct client *asker, const Ovd__Explain *message,
                       struct guard_search *search, struct error *err)
{
    uid_t user = message->user_case ? message->uid : asker->peer.uid;
    const struct device *device;
    const struct op *op;
    struct call unused;
    struct shape shape;

    if ((user != asker->peer.uid && client_check_privilege(asker, "ask for another user", err)) ||
        find_guard(asker, message->op, &op, err) ||
        shape_parse_keys(op, message->keys, message->n_keys, &shape, &unused, err) ||
        pattern_parse(op, message->keys, message->n_keys, &search->pattern, err) ||
        machine_find_device(&asker->server->dispatcher->machine, message->device, &device, err))
        return err->code;
    search->asked = guard_call_make(&shape, device, user, "");
    return 0;
}

int guard_explain_begin(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct guard_explain), resume, release};
    const Ovd__Explain *message = in->message->explain;
    struct guard_search search = {0};
    struct supposition *supposition;

    if (read_search(in->client, message, &search, err) ||
        supposition_read(in->client, message->suppose, search.pattern.op, &supposition, err)) {
        matcher_clear_filter(&search.pattern);
        return err->code;
    }

    struct guard_explain *explain = request_new(in, &KIND);
    explain->search = search;
    explain->supposition = supposition;
    explain->eventually = message->eventually;
    resume(&explain->request);
    return 0;
}
