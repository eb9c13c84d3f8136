#include "daemon/denials/auto_deny.h"

#include "base/text.h"
#include "daemon/policy/to_proto.h"
#include "proto/frame.h"
#include "proto/reason.h"

#define AUTHOR_BYTES 32

static void describe_guard(Ovd__Denial *denial, const struct guard_failure *guard,
                           char author[AUTHOR_BYTES])
{
    snprintf(author, AUTHOR_BYTES, "a job of uid %u", guard->owner.uid);
    denial->added_by = author;
    denial->guard = (Ovd__GuardOwner *)&guard->owner;
    denial->script = (char *)guard->script;
    denial->live = guard->live;
    denial->compiler = "";
}

static struct denial_brief put_failure(struct denylist *list, const struct denial_target *target,
                                       enum denylist_scope scope, const struct failure *failure,
                                       const char *detail, int64_t duration_s)
{
    const struct override *override = target->override;
    bool is_c = target->planner || override->backend == BACKEND_HOST;
    char id[STORE_ID_BYTES], evidence[DENYLIST_EVIDENCE_LIMIT_BYTES], author[AUTHOR_BYTES];
    Ovd__Denial denial = OVD__DENIAL__INIT;
    struct proto_shape attributes;
    Ovd__Settings settings;
    struct proto_call call;

    denylist_id(target, scope, id);
    text_copy(evidence, sizeof evidence, failure->evidence ? failure->evidence : "");
    denial.id = id;
    denial.op = (char *) override->op->name;
    denial.override = (char *) override->name;
    denial.n_shape = to_proto_shape(&attributes, target->shape);
    denial.shape = attributes.list;
    denial.scope = scope == DENY_CLASS ? "class" : target->planner ? "override" : "variant";
    denial.reason = (char *)failure->reason;
    denial.detail = (char *)detail;
    denial.evidence = text_sanitize(evidence, true);
    denial.created = list->now.date;
    denial.expires = duration_s ? list->now.date + duration_s : 0;
    denial.variant = (char *)target->variant;
    denial.device_model = (char *)target->device->model;
    denial.arch = (char *)target->device->arch;
    denial.compiler = (char *)(is_c ? target->machine->cc : target->machine->nvrtc).version;
    denial.driver = (char *)target->machine->driver;
    denial.release = OVD_VERSION;
    denial.override_hash = (char *) override->hash;
    if (target->live_plan_hash) {
        denial.live = true;
        denial.code_hash = (char *) override->code_hash;
        denial.plan_hash = (char *)target->live_plan_hash;
    }
    if (target->problem || target->guard) {
        settings = to_proto_settings(target->settings);
        denial.settings = &settings;
    }
    if (target->problem)
        denial.call = to_proto_call(&call, override->op, target->problem);
    if (target->guard)
        describe_guard(&denial, target->guard, author);
    return denylist_put_new(list, denial);
}

static bool is_variant_denied_live(struct denylist *list, const struct denial_target *target)
{
    Ovd__Denial *denial = denylist_get(list, target, DENY_VARIANT);
    bool found = denial && denial->live && !denial->expires;

    frame_free(denial);
    return found;
}

/*
 * Whether a class's denial counts towards that of its variant. A guard compiles for each class, so
 * a failed compile says nothing of the others. Nor do bits that vary, which only some jobs forbid.
 */
static bool counts_against_variant(const struct denial_target *target, const char *reason)
{
    if (!target->guard)
        return !denial_is_waivable(reason);
    return strcmp(reason, REASON_WRONG_RESULT) == 0 || strcmp(reason, REASON_STRAY_WRITE) == 0 ||
           strcmp(reason, REASON_LAUNCH_FAULT) == 0 || strcmp(reason, REASON_LAUNCH_TIMEOUT) == 0;
}

/* A variant's denial is permanent only if enough of its classes' denials are. */
static void deny_variant_if_due(struct denylist *list, const struct denial_target *target,
                                const struct failure *last)
{
    char prefix[DENIAL_GROUP_DIGITS + 1];
    struct failure failure;
    Ovd__Denial *denial = NULL;
    int classes = 0, permanent = 0;

    denial_id_group(target->variant, target->device->model, prefix);
    while ((denial = denylist_next_in_force(list, prefix, denial))) {
        if (strcmp(denial->scope, "class") == 0 && strcmp(denial->variant, target->variant) == 0 &&
            counts_against_variant(target, denial->reason) &&
            !denial_why_foreign(denial, target->machine)) {
            classes++;
            permanent += denial->expires == 0;
        }
    }
    /* A trial or call that ends late must not replace a denial with one that is easier to lift. */
    if (classes < AUTO_DENY_CLASSES_PER_VARIANT || is_variant_denied_live(list, target))
        return;
    failure_set(&failure, last->reason, "it has failed on %d shape classes; on the last, %s",
                classes, last->detail);
    failure.evidence = last->evidence;
    put_failure(list, target, DENY_VARIANT, &failure, failure.detail,
                permanent < AUTO_DENY_CLASSES_PER_VARIANT ? AUTO_DENY_TIMEOUT_DURATION_S : 0);
}

struct denial_brief auto_deny_record(struct denylist *list, const struct denial_target *target,
                                     enum denylist_scope scope, const struct failure *failure)
{
    /* Expired denials stay in the store, to tell a repeated timeout from a first one. */
    Ovd__Denial *earlier = denylist_get(list, target, scope);
    /* Two devices can hit one failure at once, so a timed denial still in force is no repeat. */
    bool repeat = earlier && !denial_is_waivable(earlier->reason) &&
                  (earlier->expires == 0 || !denial_in_force(earlier, &list->now));
    frame_free(earlier);

    struct denial_brief brief = put_failure(
        list, target, scope, failure, target->guard ? target->guard->detail : failure->detail,
        failure->timeout && !repeat ? AUTO_DENY_TIMEOUT_DURATION_S : 0);
    if (scope == DENY_CLASS && counts_against_variant(target, failure->reason))
        deny_variant_if_due(list, target, failure);
    return brief;
}
