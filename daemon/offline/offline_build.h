/* Plans and compiles one override without a daemon, under the daemon's watchdogs. Calls block. */
#pragma once

#include "daemon/children/compiler_pool.h"
#include "daemon/children/footprint.h"
#include "daemon/children/planner.h"
#include "daemon/policy/policy.h"

struct offline_build {
    const struct override *override;
    struct ovd_target target;
    const struct policy_settings *settings; /* the built-in ones, until the caller sets others */
    char *scratch;
    struct compiler_pool pool;
    struct planner planner;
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

/* Marks a result as failed, with a copy of `failure`. It must not have failed already. */
void build_result_fail(struct build_result *result, const struct failure *failure);
