/* Runs one override's planner in a child process, one query at a time, under a deadline. */
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "daemon/common/failure.h"
#include "daemon/registry/registry.h"

#define PLANNER_TIMEOUT_MS 2000
#define PLANNER_MAX_QUEUED 1024

/* A request for one plan. The caller owns it, and must keep it until `answered` has run. */
struct plan_query {
    TAILQ_ENTRY(plan_query) link;
    const struct ovd_problem *problem;
    const struct ovd_target *target;
    bool urgent; /* goes ahead of those that are not */
    /* Called when its turn comes. If it returns false, `answered` gets NULL for both arguments. */
    bool (*still_wanted)(struct plan_query *query);
    /* Gets a plan that has passed plan_check, or else a failure. Both are borrowed. */
    void (*answered)(struct plan_query *query, const struct ovd_plan *plan,
                     const struct failure *failure);
};

struct planner {
    uv_loop_t *loop;
    const struct override *override;
    uint64_t idle_exit_ms;
    int code_fd; /* borrowed; set it before the first query */
    struct child *child;
    bool stopping;
    struct plan_query *current;
    TAILQ_HEAD(, plan_query) queue;
    unsigned queued;
};

void planner_init(struct planner *planner, uv_loop_t *loop, const struct override *override,
                  uint64_t idle_exit_ms);

/* `answered` runs exactly once, and may do so before this returns. */
void planner_ask(struct planner *planner, struct plan_query *query);
