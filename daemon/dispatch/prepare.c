#include "daemon/dispatch/prepare.h"

#include "base/alloc.h"
#include "daemon/dispatch/denials.h"

static void on_compiled(void *context, const struct variant *code, const struct failure *fault)
{
    struct known_call *known = context;

    if (fault) {
        struct denial_target target = known_call_target(known, code);
        denials_blame(known->dispatcher, &target, DENY_VARIANT, fault);
    }
    known_call_release(known);
}

/* A denial for a failed compile names the call `blamed`. If that is NULL, none is made. */
static void compile(struct variant *code, struct compile_limits limits, struct known_call *blamed)
{
    if (variant_compile(code, limits, blamed ? on_compiled : NULL, blamed) && blamed)
        known_call_hold(blamed);
}

static void keep_plan(struct call_candidate *candidate, const struct ovd_plan *plan)
{
    struct known_call *known = candidate->known;
    struct compile_recipe recipe =
        compile_recipe_for_plan(candidate->override, &known->device->target, plan);

    candidate->plan = memcpy(alloc_zeroed(1, sizeof *plan), plan, sizeof *plan);
    candidate->variant = *plan->declined ? NULL : variant_get(known->dispatcher, &recipe);
    candidate->backoff = (struct backoff){0};
    candidate->checked_serial = 0;
    if (candidate->variant) {
        struct denial_target target = known_call_target(known, candidate->variant);
        denylist_id(&target, DENY_CLASS, candidate->class_id);
    }
}

static void on_answer(struct plan_query *query, const struct ovd_plan *plan,
                      const struct failure *failure)
{
    struct call_candidate *candidate = (struct call_candidate *)query;
    struct known_call *known = candidate->known;
    struct denial_target target = known_call_target(known, candidate->planner->code);

    if (plan)
        keep_plan(candidate, plan);
    else if (failure && failure->reason && candidate->may_blame)
        denials_blame(known->dispatcher, &target, DENY_CLASS, failure);
    else if (failure)
        backoff_record(&candidate->backoff, failure);
    candidate->asking = false;
    candidate->may_blame = false;
    dispatcher_wake(known->dispatcher);
    known_call_release(known);
}

static void ask_planner(struct call_candidate *candidate,
                        bool (*still_wanted)(struct plan_query *query))
{
    struct known_call *known = candidate->known;

    candidate->asking = true;
    candidate->query = (struct plan_query){.problem = &known->problem,
                                           .target = &known->device->target,
                                           .urgent = candidate->may_blame,
                                           .still_wanted = still_wanted,
                                           .answered = on_answer};
    candidate->planner->process.code_fd = candidate->planner->code->code.fd;
    known_call_hold(known);
    planner_ask(&candidate->planner->process, &candidate->query);
}

void prepare_plan(struct call_candidate *candidate, bool may_blame,
                  bool (*still_wanted)(struct plan_query *query))
{
    struct variant *planner_code = candidate->planner->code;

    if (candidate->variant) {
        variant_load(candidate->variant);
    } else if (planner_code->state != VARIANT_READY) {
        variant_load(planner_code);
        compile(planner_code, compile_limits_for_planners, may_blame ? candidate->known : NULL);
    } else {
        candidate->may_blame |= may_blame;
        if (!candidate->asking)
            ask_planner(candidate, still_wanted);
    }
}

void prepare_kernel(struct call_candidate *candidate)
{
    const struct policy_settings *settings = known_call_match(candidate->known).settings;
    struct compile_limits limits = {settings->compile_timeout_ms, settings->compile_memory_bytes};

    compile(candidate->variant, limits, candidate->known);
}
