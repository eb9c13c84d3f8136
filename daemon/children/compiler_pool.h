/* A bounded pool of compiler children, each under a deadline and a limit on memory. */
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "daemon/common/failure.h"
#include "daemon/registry/registry.h"

#define COMPILER_POOL_MAX_QUEUED 256

/* All the inputs of a compile except the compiler, and the names of the kernels to launch. */
struct compile_recipe {
    const struct override *override;
    bool planner;
    int sm; /* 0 for C */
    uint32_t define_count;
    struct ovd_define defines[OVD_MAX_DEFINES];
    char kernels[OVD_MAX_LAUNCHES][sizeof((struct ovd_launch *)0)->kernel];
};

/* The recipe for a checked plan's kernels. Unused parts of its arrays are zero. */
struct compile_recipe compile_recipe_for_plan(const struct override *override,
                                              const struct ovd_target *target,
                                              const struct ovd_plan *plan);

struct compile_limits {
    uint64_t timeout_ms;
    uint64_t memory_bytes;
};

/* The fixed limits for compiling a planner. Those for kernels come from the policy. */
extern const struct compile_limits compile_limits_for_planners;

struct compile_result {
    int code_fd; /* the callback must close it; -1 after a failure */
    struct failure failure;
    const char *log; /* borrowed */
    uint64_t elapsed_ms;
};

struct compiler_pool {
    uv_loop_t *loop;
    const char *scratch;
    TAILQ_HEAD(, compile) queue;
    unsigned queued, running, width;
};

/* Compiles make folders in `scratch`, which must outlive the pool. */
void compiler_pool_init(struct compiler_pool *pool, uv_loop_t *loop, const char *scratch);

/* Unless this fails, `done` runs once, from the loop. The deadline starts with the child. */
int compiler_pool_submit(struct compiler_pool *pool, const struct compile_recipe *recipe,
                         struct compile_limits limits,
                         void (*done)(void *context, const struct compile_result *result),
                         void *context, struct error *err);
