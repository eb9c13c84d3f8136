#include "daemon/offline/offline_build.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/text.h"
#include "daemon/children/child.h"
#include "daemon/registry/binary.h"

/* In effect for ever: see offline_build_stop_planner. */
#define PLANNER_IDLE_MS (24 * 3600 * 1000)

struct step {
    struct plan_query question;
    struct offline_build *build;
    struct build_result *result;
};

int offline_build_open(struct offline_build *build, const struct override *override,
                       struct ovd_target target, struct error *err)
{
    char temporary[PATH_MAX] = P_tmpdir;

    uv_os_tmpdir(temporary, &(size_t){sizeof temporary});
    *build = (struct offline_build){override, target, &policy_builtin_settings,
                                    alloc_format("%s/ovd-check-XXXXXX", temporary)};
    if (!mkdtemp(build->scratch)) {
        error_format(err, ERR_SYSTEM, "cannot make a folder in %s: %m", temporary);
        free(build->scratch);
        return ERR_SYSTEM;
    }
    compiler_pool_init(&build->pool, uv_default_loop(), build->scratch);
    planner_init(&build->planner, uv_default_loop(), override, PLANNER_IDLE_MS);
    return 0;
}

static void forget(struct kept_compile *kept)
{
    if (kept->log && kept->code_fd >= 0)
        close(kept->code_fd);
    free(kept->log);
}

void offline_build_close(struct offline_build *build)
{
    for (size_t i = 0; i < OFFLINE_BUILD_KEPT_COMPILES; i++)
        forget(&build->kept[i]);
    if (build->planner.code_fd >= 0)
        close(build->planner.code_fd);
    file_remove_tree(build->scratch);
    free(build->scratch);
}

void build_result_fail(struct build_result *result, const struct failure *failure)
{
    result->failed = true;
    result->failure = *failure;
    footprint_blame_printf(&result->footprint, &result->failure);
    result->failure.evidence =
        text_sanitize(alloc_string(failure->evidence ? failure->evidence : ""), true);
}

static void on_compiled(void *context, const struct compile_result *compiled)
{
    struct kept_compile *kept = context;

    kept->log = text_sanitize(alloc_string(compiled->log), true);
    kept->code_fd = compiled->code_fd;
    kept->elapsed_ms = compiled->elapsed_ms;
    kept->failure = compiled->failure;
    kept->failure.evidence = kept->log;
}

static bool is_same_compile(const struct kept_compile *kept, const struct compile_recipe *recipe,
                            struct compile_limits limits)
{
    return kept->log && kept->recipe.planner == recipe->planner &&
           memcmp(kept->recipe.defines, recipe->defines, sizeof recipe->defines) == 0 &&
           memcmp(kept->recipe.kernels, recipe->kernels, sizeof recipe->kernels) == 0 &&
           memcmp(&kept->limits, &limits, sizeof limits) == 0;
}

static const struct kept_compile *compile_once(struct offline_build *build,
                                               const struct compile_recipe *recipe,
                                               struct compile_limits limits)
{
    struct compile_result refusal = {.code_fd = -1, .log = ""};
    struct error err;

    for (size_t i = 0; i < OFFLINE_BUILD_KEPT_COMPILES; i++) {
        if (is_same_compile(&build->kept[i], recipe, limits))
            return &build->kept[i];
    }

    struct kept_compile *kept = &build->kept[build->compile_count++ % OFFLINE_BUILD_KEPT_COMPILES];
    forget(kept);
    *kept = (struct kept_compile){*recipe, limits};
    if (compiler_pool_submit(&build->pool, recipe, limits, on_compiled, kept, &err)) {
        failure_set(&refusal.failure, NULL, "%s", err.message);
        on_compiled(kept, &refusal);
    }
    uv_run(build->pool.loop, UV_RUN_DEFAULT);
    return kept;
}

static void compile(struct offline_build *build, const struct compile_recipe *recipe,
                    struct compile_limits limits, struct build_result *result)
{
    const struct kept_compile *kept = compile_once(build, recipe, limits);
    struct failure failure = kept->failure;

    free(result->log);
    result->log = alloc_string(kept->log);
    result->compile_ms = kept->elapsed_ms;
    if (kept->code_fd >= 0) {
        result->code_fd = fcntl(kept->code_fd, F_DUPFD_CLOEXEC, 0);
        if (result->code_fd >= 0)
            return;
        failure_set(&failure, NULL, "cannot hold the compiled code: %m");
    }
    build_result_fail(result, &failure);
}

void offline_build_stop_planner(struct offline_build *build)
{
    if (build->planner.child && !build->planner.stopping)
        child_set_deadline(build->planner.child, 0);
}

static void on_answer(struct plan_query *question, const struct ovd_plan *plan,
                      const struct failure *failure)
{
    struct build_result *result = ((struct step *)question)->result;

    offline_build_stop_planner(((struct step *)question)->build);
    if (plan)
        result->plan = *plan;
    else
        build_result_fail(result, failure);
}

static void build_kernels(struct offline_build *build, struct build_result *result)
{
    const struct policy_settings *settings = build->settings;
    struct compile_limits limits = {settings->compile_timeout_ms, settings->compile_memory_bytes};
    struct compile_recipe recipe =
        compile_recipe_for_plan(build->override, &build->target, &result->plan);
    struct failure failure;

    if (binary_refuses(build->override, build->target.sm, settings->allow_ptx, &failure)) {
        build_result_fail(result, &failure);
        return;
    }
    compile(build, &recipe, limits, result);
    if (!result->failed && footprint_read(result->code_fd, &result->footprint) &&
        (signature_refuses(result->footprint.signatures, &result->plan, build->override->op,
                           &failure) ||
         footprint_exceeds(&result->footprint, settings->max_local_bytes, &failure)))
        build_result_fail(result, &failure);
}

void offline_build_call(struct offline_build *build, const struct call *call,
                        struct build_result *result)
{
    struct step step = {
        {.problem = &call->problem, .target = &build->target, .answered = on_answer},
        build,
        result};

    *result = (struct build_result){.code_fd = -1, .log = alloc_string("")};
    if (build->planner.code_fd < 0) {
        compile(build, &(struct compile_recipe){build->override, .planner = true},
                compile_limits_for_planners, result);
        build->planner.code_fd = result->code_fd;
        result->code_fd = -1;
        result->compile_ms = 0;
    }
    if (!result->failed) {
        planner_ask(&build->planner, &step.question);
        uv_run(build->pool.loop, UV_RUN_DEFAULT);
    }
    if (!result->failed && !*result->plan.declined)
        build_kernels(build, result);
}

void build_result_free(struct build_result *result)
{
    if (result->code_fd >= 0)
        close(result->code_fd);
    free((char *)result->failure.evidence);
    free(result->log);
}
