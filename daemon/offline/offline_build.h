/* Plans and compiles one override without a daemon, under the daemon's watchdogs. Calls block. */
#pragma once

#include "daemon/children/compiler_pool.h"
#include "daemon/children/footprint.h"
#include "daemon/children/planner.h"
#include "daemon/policy/policy.h"

#define OFFLINE_BUILD_KEPT_COMPILES 8

/* A compile that has ended, kept since a sweep has many shapes for each variant. */
struct kept_compile {
    struct compile_recipe recipe;
    struct compile_limits limits;
    int code_fd; /* -1 after a failure */
    struct failure failure;
    char *log; /* NULL if this entry is unused */
    uint64_t elapsed_ms;
};

struct offline_build {
    const struct override *override;
    struct ovd_target target;
    const struct policy_settings *settings; /* the built-in ones, until the caller sets others */
    char *scratch;
    struct compiler_pool pool;
    struct planner planner;
    struct kept_compile kept[OFFLINE_BUILD_KEPT_COMPILES];
    size_t compile_count; /* the newest entry replaces the oldest */
};

/* The plan and the compiled code for one call, or why there are none. */
struct build_result {
    struct ovd_plan plan;
    int code_fd; /* -1 unless it compiled */
    struct footprint footprint;
    bool failed;
    struct failure failure; /* owns its `evidence` */
    char *log;              /* never NULL */
    uint64_t compile_ms;
};

int offline_build_open(struct offline_build *build, const struct override *override,
                       struct ovd_target target, struct error *err);
void offline_build_close(struct offline_build *build);

/* Plans and compiles one call. The caller must pass the result to build_result_free. */
void offline_build_call(struct offline_build *build, const struct call *call,
                        struct build_result *result);
void build_result_free(struct build_result *result);

/* Whoever asks the planner must then call this, or uv_run will wait for its idle process. */
void offline_build_stop_planner(struct offline_build *build);

/* Whether the call was planned and compiled, and nothing has failed since. */
static inline bool build_result_can_launch(const struct build_result *result)
{
    return result->code_fd >= 0 && !result->failed;
}

/* Marks a result as failed, with a copy of `failure`. It must not have failed already. */
void build_result_fail(struct build_result *result, const struct failure *failure);
