/* Runs one override's planner in a child of its own, a question at a time, under a deadline. */
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "daemon/common/failure.h"
#include "daemon/registry/registry.h"

#define PLANNER_TIMEOUT_MS 2000
#define PLANNER_MAX_QUEUED 1024

/* The asker's memory, which must last until `answered` has run. */
struct question {
    TAILQ_ENTRY(question) link;
    const struct ovd_problem *problem;
    const struct ovd_target *target;
    bool urgent; /* goes ahead of those that are not */
    /* Asked just before the child is. If false, `answered` gets neither a plan nor a failure. */
    bool (*still_wanted)(struct question *question);
    /* A plan has passed plan_check. Both are borrowed. */
    void (*answered)(struct question *question, const struct ovd_plan *plan,
                     const struct failure *failure);
};

struct planner {
    uv_loop_t *loop;
    const struct override *override;
    uint64_t idle_exit_ms;
    int code_fd; /* borrowed; set it before the first question */
    struct child *child;
    bool stopping;
    struct question *asked;
    TAILQ_HEAD(, question) queue;
    unsigned queued;
};

void planner_init(struct planner *planner, uv_loop_t *loop, const struct override *override,
                  uint64_t idle_exit_ms);

/* `answered` runs exactly once, and may do so before this returns. */
void planner_ask(struct planner *planner, struct question *question);
