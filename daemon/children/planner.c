#include "daemon/children/planner.h"

#include <unistd.h>

#include "base/text.h"
#include "daemon/children/child.h"
#include "kernels/contract/plan.h"
#include "proto/reason.h"

static void start_next(struct planner *planner);

static void answer(struct planner *planner, const struct ovd_plan *plan,
                   const struct failure *failure)
{
    struct plan_query *query = planner->current;

    planner->current = NULL;
    if (query)
        query->answered(query, plan, failure);
}

static void stop(struct planner *planner)
{
    planner->stopping = true;
    child_kill(planner->child);
}

static int read_plan(const struct planner *planner, const Ovd__ChildReply *reply,
                     struct ovd_plan *plan, struct error *err)
{
    if (reply->verdict != OVD__CHILD_VERDICT__CHILD_DONE)
        return error_set(err, ERR_INVALID, "%s", reply->error->message);
    if (!child_unpack(reply->plan, plan, sizeof *plan))
        return error_set(err, ERR_INVALID, "the planner sent no plan");
    if (plan_check(plan, planner->override->op, planner->override->backend, err))
        return error_set(err, ERR_INVALID, "the plan is invalid: %s", err->message);
    if (planner->current)
        plan_decline_if_partial(plan, planner->override->op, planner->current->problem);
    text_sanitize(plan->declined, false);
    return 0;
}

static void on_reply(void *owner, const Ovd__ChildReply *reply, int fd)
{
    struct planner *planner = owner;
    struct failure failure;
    struct ovd_plan plan;
    struct error err;

    if (fd >= 0)
        close(fd);
    if (read_plan(planner, reply, &plan, &err)) {
        bool machine = reply->verdict == OVD__CHILD_VERDICT__CHILD_REFUSED;
        stop(planner);
        failure_set(&failure, machine ? NULL : REASON_PLANNER_FAULT, "%s", err.message);
        answer(planner, NULL, &failure);
        return;
    }
    child_set_deadline(planner->child, planner->idle_exit_ms);
    answer(planner, &plan, NULL);
    start_next(planner);
}

/* If no query is in progress, the idle timeout has passed, and nobody hears of the failure. */
static void on_overdue(void *owner)
{
    struct failure failure;

    stop(owner);
    failure_set(&failure, REASON_PLANNER_FAULT, "the planner was still running after %d s",
                PLANNER_TIMEOUT_MS / 1000);
    failure.timeout = true;
    answer(owner, NULL, &failure);
}

static void on_ended(void *owner, const struct child_end *end)
{
    struct planner *planner = owner;
    struct failure failure;

    planner->child = NULL;
    planner->stopping = false;
    failure_set(&failure, end->outside ? NULL : REASON_PLANNER_FAULT, "the planner %s", end->how);
    answer(planner, NULL, &failure);
    start_next(planner);
}

static void ask_child(struct planner *planner)
{
    static const struct child_events EVENTS = {on_reply, on_overdue, on_ended};
    Ovd__ChildRequest request = OVD__CHILD_REQUEST__INIT;
    Ovd__MakePlan body = OVD__MAKE_PLAN__INIT;
    bool is_new = !planner->child;
    struct failure failure;
    struct error err;

    if (is_new && child_start(planner->loop, "planner", &EVENTS, planner, &planner->child, &err)) {
        failure_set(&failure, NULL, "%s", err.message);
        answer(planner, NULL, &failure);
        return;
    }
    body.problem = CHILD_BYTES(planner->current->problem);
    body.target = CHILD_BYTES(planner->current->target);
    request.body_case = OVD__CHILD_REQUEST__BODY_MAKE_PLAN;
    request.make_plan = &body;
    child_send(planner->child, &request, is_new ? planner->code_fd : -1);
    child_set_deadline(planner->child, PLANNER_TIMEOUT_MS);
}

static void start_next(struct planner *planner)
{
    while (!planner->current && !planner->stopping && !TAILQ_EMPTY(&planner->queue)) {
        struct plan_query *query = TAILQ_FIRST(&planner->queue);

        TAILQ_REMOVE(&planner->queue, query, link);
        planner->queued--;
        planner->current = query;
        if (!query->still_wanted || query->still_wanted(query))
            ask_child(planner);
        else
            answer(planner, NULL, NULL);
    }
}

void planner_init(struct planner *planner, uv_loop_t *loop, const struct override *override,
                  uint64_t idle_exit_ms)
{
    *planner = (struct planner){
        .loop = loop, .override = override, .idle_exit_ms = idle_exit_ms, .code_fd = -1};
    TAILQ_INIT(&planner->queue);
}

void planner_ask(struct planner *planner, struct plan_query *query)
{
    struct failure failure;

    if (planner->queued == PLANNER_MAX_QUEUED) {
        failure_set(&failure, NULL, "%d shapes are waiting for the planner already",
                    PLANNER_MAX_QUEUED);
        query->answered(query, NULL, &failure);
        return;
    }
    struct plan_query *overtaken = query->urgent ? TAILQ_FIRST(&planner->queue) : NULL;
    while (overtaken && overtaken->urgent)
        overtaken = TAILQ_NEXT(overtaken, link);
    if (overtaken)
        TAILQ_INSERT_BEFORE(overtaken, query, link);
    else
        TAILQ_INSERT_TAIL(&planner->queue, query, link);
    planner->queued++;
    start_next(planner);
}
