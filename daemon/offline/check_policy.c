#include "daemon/offline/check_policy.h"

#include <stdlib.h>
#include <time.h>

#include "base/alloc.h"
#include "base/text.h"
#include "daemon/policy/shadow.h"
#include "daemon/policy/to_proto.h"
#include "kernels/contract/guard_name.h"

#define MAX_WARNINGS 200

struct answer {
    Ovd__Supposition message;
    Ovd__Settings settings;
    char *use[REGISTRY_MAX_OVERRIDES];
};

static void add_warning(void *context, const char *warning)
{
    Ovd__PolicyReport *report = context;

    if (report->n_warnings < MAX_WARNINGS)
        report->warnings[report->n_warnings++] = alloc_string(warning);
}

static void warn_of_guards(Ovd__PolicyReport *report, const char *path, size_t line, size_t column,
                           const struct matcher *matcher)
{
    for (size_t i = 0; i < matcher->filter_count; i++) {
        const char *name = matcher->filters[i].op->name;

        if (!matcher->filters[i].may_be_typo)
            continue;

        char *warning = alloc_format("%s:%zu:%zu: warning: '%s' is taken as a guard's name: if it "
                                     "is one, " GUARD_NAME_PREFIX "%s says so with no warning",
                                     path, line, column, name, name);
        add_warning(report, text_sanitize(warning, false));
        free(warning);
    }
}

/* The daemon gives none of these warnings, since such a name is more often right than wrong. */
static void warn_of_possible_typos(Ovd__PolicyReport *report, const char *path,
                                   const struct policy *policy)
{
    const struct ban_list *lists[] = {&policy->deny, &policy->lift, NULL};

    for (size_t i = 0; i < policy->rule_count; i++) {
        const struct policy_rule *rule = &policy->rules[i];
        warn_of_guards(report, path, rule->line, rule->column, &rule->matcher);
    }
    for (size_t list = 0; lists[list]; list++) {
        for (size_t i = 0; i < lists[list]->count; i++) {
            const struct ban *ban = &lists[list]->entries[i];
            warn_of_guards(report, path, ban->line, ban->column, &ban->matcher);
        }
    }
}

static bool is_banned(const struct policy *policy, const char *override, const struct shape *shape,
                      const struct origin *origin)
{
    const struct ban *ban = NULL;

    do
        ban = policy_next_ban(policy, ban, override, shape, origin);
    while (ban && ban->expires && ban->expires <= time(NULL));
    return ban != NULL;
}

static int answer_question(const struct policy *policy, const struct registry *registry,
                           const Ovd__PolicyQuestion *question, struct answer *out,
                           struct error *err)
{
    enum backend backend =
        strcmp(question->backend, backend_name(BACKEND_CUDA)) == 0 ? BACKEND_CUDA : BACKEND_HOST;
    const struct override *candidates[REGISTRY_MAX_OVERRIDES];
    const struct op *op;
    struct shape shape;

    if (guard_op_find_or_native(question->op, &op, err) ||
        shape_pattern_text(op, question->keys, &shape, err))
        return err->code;

    struct origin origin = {backend,         question->arch,          question->device,
                            question->model, question->device_number, question->uid};
    struct policy_match match = policy_match(policy, &shape, &origin);
    size_t count = policy_candidates(match.settings, registry, op, backend, candidates);
    ovd__supposition__init(&out->message);
    out->settings = to_proto_settings(match.settings);
    out->message.settings = &out->settings;
    out->message.rule = (char *)(match.rule ? match.rule : "");
    out->message.use = out->use;
    for (size_t i = 0; i < count; i++) {
        if (!is_banned(policy, candidates[i]->name, &shape, &origin))
            out->use[out->message.n_use++] = (char *)candidates[i]->name;
    }
    if (op_is_guard(op) && policy_allows_guard(match.settings, op) &&
        !is_banned(policy, op->name, &shape, &origin))
        out->use[out->message.n_use++] = (char *)op->name;
    return 0;
}

int check_policy(const struct registry *registry, const Ovd__CheckPolicy *request,
                 void (*send)(Ovd__PolicyReport *report), struct error *err)
{
    struct answer *answers = alloc_zeroed(request->n_questions, sizeof *answers);
    Ovd__PolicyReport report = OVD__POLICY_REPORT__INIT;
    char *warnings[MAX_WARNINGS];
    struct policy *policy = NULL;
    int rc = policy_load(request->path, registry, &policy, err);

    report.warnings = warnings;
    report.answers = alloc_zeroed(request->n_questions, sizeof(Ovd__Supposition *));
    for (size_t i = 0; !rc && i < request->n_questions; i++) {
        report.answers[report.n_answers++] = &answers[i].message;
        rc = answer_question(policy, registry, request->questions[i], &answers[i], err);
    }
    if (!rc) {
        for (char *const *warning = policy_warnings(policy); *warning; warning++)
            add_warning(&report, *warning);
        shadow_find(policy, request->path, add_warning, &report);
        warn_of_possible_typos(&report, request->path, policy);
        report.path = text_sanitize(request->path, false);
        report.rules = (uint32_t)policy_rule_count(policy);
        report.hash = (char *)policy_hash(policy);
        report.bans = (uint32_t)policy_deny_list(policy)->count;
        report.lifts = (uint32_t)policy_lift_list(policy)->count;
        send(&report);
    }
    for (size_t i = 0; i < report.n_warnings; i++)
        free(warnings[i]);
    free(report.answers);
    free(answers);
    policy_free(policy);
    return rc;
}
