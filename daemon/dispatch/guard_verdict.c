#include "daemon/dispatch/guard_verdict.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/log.h"
#include "daemon/dispatch/denials.h"
#include "daemon/dispatch/guard_backoffs.h"
#include "daemon/dispatch/guard_proofs.h"
#include "daemon/dispatch/guard_turns.h"
#include "proto/frame.h"
#include "proto/reason.h"

/* Far above any real time, and low enough that sums of these stay finite. */
#define TIME_LIMIT_US 1e12

/* The reasons that a verdict may have. */
static const struct verdict_kind {
    const char *reason;
    enum { VERDICT_PASS, VERDICT_PENDING, VERDICT_FAILURE } result;
    bool is_timeout;
    /* In service, a wrong answer shows that trials miss the bug, so no class is safe from it. */
    enum denylist_scope live_scope;
} KINDS[] = {
    {"", VERDICT_PASS},
    {REASON_SLOWER, VERDICT_PASS},
    {REASON_PENDING, VERDICT_PENDING},
    {REASON_COMPILE_TIMEOUT, VERDICT_FAILURE, true, DENY_CLASS},
    {REASON_COMPILE_ERROR, VERDICT_FAILURE, false, DENY_CLASS},
    {REASON_COMPILE_MEMORY, VERDICT_FAILURE, false, DENY_CLASS},
    {REASON_LAUNCH_TIMEOUT, VERDICT_FAILURE, true, DENY_CLASS},
    {REASON_LAUNCH_FAULT, VERDICT_FAILURE, false, DENY_CLASS},
    {REASON_NONDETERMINISTIC, VERDICT_FAILURE, false, DENY_CLASS},
    {REASON_WRONG_RESULT, VERDICT_FAILURE, false, DENY_VARIANT},
    {REASON_STRAY_WRITE, VERDICT_FAILURE, false, DENY_VARIANT},
};

static int find_kind(const char *reason, const struct verdict_kind **kind, struct error *err)
{
    char known[ERROR_MESSAGE_BYTES] = "";

    for (*kind = KINDS; *kind < KINDS + ARRAY_COUNT(KINDS); ++*kind) {
        if (strcmp((*kind)->reason, reason) == 0)
            return 0;
        text_append_item(known, sizeof known, (*kind)->reason);
    }
    return error_set(err, ERR_INVALID, "'%.40s' is not the reason of a verdict: expected %s",
                     reason, known);
}

static int check_texts(const Ovd__Verdict *verdict, struct error *err)
{
    const struct {
        const char *name, *text;
        size_t limit_bytes;
    } texts[] = {
        {"detail", verdict->detail, DENYLIST_NOTE_LIMIT_BYTES},
        {"evidence", verdict->evidence, DENYLIST_EVIDENCE_LIMIT_BYTES},
        {"script", verdict->script, DENIAL_SCRIPT_LIMIT_BYTES},
        {"notes", verdict->notes, GUARD_NOTES_LIMIT_BYTES},
    };

    for (size_t i = 0; i < ARRAY_COUNT(texts); i++) {
        if (strlen(texts[i].text) > texts[i].limit_bytes)
            return error_set(err, ERR_LIMIT, "`%s` has %zu bytes: the limit is %zu", texts[i].name,
                             strlen(texts[i].text), texts[i].limit_bytes);
    }
    /* The other texts are for people, and are sanitized. This one must come back unchanged. */
    if (!text_is_clean(verdict->notes, true))
        return error_set(err, ERR_INVALID, "`notes` is not printable UTF-8");
    return 0;
}

static int check_pass(const struct guard_call *call, const Ovd__Verdict *verdict, struct error *err)
{
    int64_t tokens = guard_call_tokens(call);

    if (tokens < verdict->least_tokens || tokens > verdict->most_tokens)
        return error_set(err, ERR_INVALID,
                         "a pass for %" PRId64 "..%" PRId64
                         " tokens does not cover its own call, which has %" PRId64,
                         verdict->least_tokens, verdict->most_tokens, tokens);
    if (!(verdict->kernel_us >= 0 && verdict->kernel_us <= TIME_LIMIT_US &&
          verdict->reference_us >= 0 && verdict->reference_us <= TIME_LIMIT_US))
        return error_set(err, ERR_INVALID, "the times are %g and %g us: expected 0 to %g",
                         verdict->kernel_us, verdict->reference_us, TIME_LIMIT_US);
    if (verdict->bytes > INT64_MAX)
        return error_set(err, ERR_INVALID, "`bytes` is %" PRIu64 ": the limit is %" PRId64,
                         verdict->bytes, INT64_MAX);
    return 0;
}

/* Ids are short. A client that has searched for another's must not get to replace that denial. */
static int check_ids(struct denylist *list, const struct denial_target *target, struct error *err)
{
    char id[STORE_ID_BYTES];
    int rc = 0;

    for (enum denylist_scope scope = DENY_CLASS; !rc && scope <= DENY_VARIANT; scope++) {
        denylist_id(target, scope, id);

        Ovd__Denial *denial = store_get(list->store, id);
        if (denial && strcmp(denial->variant, target->variant) != 0)
            rc = error_set(err, ERR_LIMIT, "another kernel's denial has the id %s", id);
        frame_free(denial);
    }
    return rc;
}

/* Many ranks may report one failure, and each new denial revokes every client's leases. */
static bool is_known(struct denylist *list, const struct denial_target *target,
                     enum denylist_scope scope, const struct failure *failure)
{
    Ovd__Denial *earlier = denylist_get(list, target, scope);
    bool known = denial_in_force(earlier, &list->now) && !denial_is_waivable(earlier->reason) &&
                 (!earlier->expires || failure->timeout);

    frame_free(earlier);
    return known;
}

/*
 * Makes room for a class's denial and its variant's, each with a script of this size. An operator
 * may import any amount, so this removes no more than is about to be added.
 */
static void make_room(struct dispatcher *dispatcher, uid_t user, size_t script_bytes)
{
    struct denylist *list = &dispatcher->denylist;
    struct guard_usage usage = guard_index_usage(&list->index.guards, user);

    for (int i = 0; i < 2 && usage.count + 2 > GUARD_DENIALS_MAX_PER_USER; i++) {
        denials_lift(dispatcher, usage.oldest, "the daemon", "its user has too many denials");
        usage = guard_index_usage(&list->index.guards, user);
    }

    size_t limit_bytes = MAX(usage.bytes, GUARD_SCRIPTS_LIMIT_BYTES_PER_USER);
    while (usage.bytes + 2 * script_bytes > limit_bytes) {
        denylist_drop_script(list, usage.oldest_with_bytes);
        usage = guard_index_usage(&list->index.guards, user);
    }
}

static int deny(struct dispatcher *dispatcher, const struct guard_call *call,
                enum denylist_scope scope, const struct failure *failure, struct guard_failure told,
                struct error *err)
{
    struct denial_target target = guard_call_target(dispatcher, call);
    struct denylist *list = denials_now(dispatcher);

    if (check_ids(list, &target, err))
        return err->code;
    if (is_known(list, &target, scope, failure))
        return 0;

    struct policy_settings settings = guard_decide_fit(guard_decide_match(dispatcher, call));
    char *detail = text_sanitize(alloc_string(told.detail), false);
    char *script = text_sanitize(alloc_string(told.script), true);

    make_room(dispatcher, call->user, strlen(script));
    told = (struct guard_failure){guard_call_owner(call), detail, script, told.live};
    target.guard = &told;
    target.settings = &settings;
    denials_blame(dispatcher, &target, scope, failure);
    free(detail);
    free(script);
    return 0;
}

static void deny_slower(struct dispatcher *dispatcher, const struct guard_call *call,
                        struct guard_decision *decision, const char *script)
{
    struct guard_failure told = {.detail = decision->refusal.detail, .script = script};
    struct error ignored;

    if (decision->refusal.reason && !*decision->outcome.denial &&
        !deny(dispatcher, call, DENY_CLASS, &decision->refusal, told, &ignored))
        memcpy(decision->outcome.denial, call->class_id, sizeof decision->outcome.denial);
}

void guard_verdict_record_refusal(struct dispatcher *dispatcher, const struct guard_call *call,
                                  struct guard_decision *decision)
{
    deny_slower(dispatcher, call, decision, "");
}

static int record_pass(struct dispatcher *dispatcher, const struct guard_turn *turn,
                       const struct guard_call *call, const Ovd__Verdict *verdict,
                       struct error *err)
{
    struct guard_decision decision;
    char class[SHAPE_TEXT_BYTES];

    if (guard_proofs_add(dispatcher, call, verdict, err))
        return err->code;
    guard_backoffs_forget(dispatcher, call);
    log_info("%s is proven for %s and uid %u, in %" PRIu64 " ms", call->override.name,
             class_text_format(&call->shape, class), call->user,
             (clock_now_ns() - turn->started_ns) / NS_PER_MS);
    guard_decide(dispatcher, call, (struct guard_question){clock_now_ns()}, &decision);
    decision.refusal.evidence = verdict->evidence;
    deny_slower(dispatcher, call, &decision, verdict->script);
    guard_decide_release(&decision);
    return 0;
}

static int record_failure(struct dispatcher *dispatcher, const struct guard_call *call,
                          const struct verdict_kind *kind, const Ovd__Verdict *verdict,
                          struct error *err)
{
    struct guard_failure told = {.detail = verdict->detail, verdict->script, verdict->live};
    struct failure failure;

    failure_set(&failure, kind->reason, "%s", verdict->detail);
    failure.timeout = kind->is_timeout;
    failure.evidence = verdict->evidence;
    if (!deny(dispatcher, call, verdict->live ? kind->live_scope : DENY_CLASS, &failure, told, err))
        return 0;
    /* With no denial to stop it, the kernel must not go on serving on its proof. */
    guard_proofs_remove(dispatcher, call->variant, call->class_id);
    denylist_note_change(&dispatcher->denylist);
    return err->code;
}

/* It is `lasting`, since a job that waits would otherwise sit through every retry. */
static void postpone(struct dispatcher *dispatcher, const struct guard_call *call, const char *why)
{
    char class[SHAPE_TEXT_BYTES];
    struct failure failure;

    failure_set(&failure, NULL, "%s", why);
    failure.lasting = true;
    log_warn("%s is pending for %s: %s", call->override.name,
             class_text_format(&call->shape, class), failure.detail);
    guard_backoffs_record(dispatcher, call, &failure);
}

int guard_verdict_record(struct dispatcher *dispatcher, uint64_t holder,
                         const struct guard_call *call, const Ovd__Verdict *verdict,
                         struct error *err)
{
    const struct guard_turn *turn = guard_turns_find(dispatcher, holder);
    bool has_turn =
        turn && turn->state == TURN_RUNNING && strcmp(turn->call.class_id, call->class_id) == 0;
    const struct verdict_kind *kind;
    int rc = 0;

    if (find_kind(verdict->reason, &kind, err) || check_texts(verdict, err) ||
        (kind->result == VERDICT_PASS && check_pass(call, verdict, err)))
        return err->code;
    if (verdict->live && kind->result != VERDICT_FAILURE)
        return error_set(err, ERR_INVALID, "a verdict from service must be a failure");
    if (kind->result == VERDICT_PASS && !has_turn)
        return error_set(err, ERR_NOT_FOUND, "this connection has no turn for that class's trial");

    if (kind->result == VERDICT_PASS)
        rc = record_pass(dispatcher, turn, call, verdict, err);
    else if (kind->result == VERDICT_FAILURE)
        rc = record_failure(dispatcher, call, kind, verdict, err);
    if (rc || kind->result == VERDICT_PENDING)
        postpone(dispatcher, call, rc ? err->message : verdict->detail);
    if (has_turn && !verdict->live)
        guard_turns_end(dispatcher, holder);
    dispatcher_wake(dispatcher);
    return rc;
}
