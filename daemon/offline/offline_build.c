#include "daemon/offline/offline_build.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/text.h"
#include "daemon/registry/binary.h"

/* The planner leaves as soon as it has answered, so none is left when the workshop closes. */
#define PLANNER_IDLE_MS 0

struct step {
    struct question question;
    struct product *product;
};

int workshop_open(struct workshop *workshop, const struct override *override,
                  struct ovd_target target, struct error *err)
{
    char temporary[PATH_MAX] = P_tmpdir;

    uv_os_tmpdir(temporary, &(size_t){sizeof temporary});
    *workshop = (struct workshop){override, target, &policy_builtin_settings,
                                  alloc_format("%s/ovd-check-XXXXXX", temporary)};
    if (!mkdtemp(workshop->scratch)) {
        error_format(err, ERR_SYSTEM, "cannot make a folder in %s: %m", temporary);
        free(workshop->scratch);
        return ERR_SYSTEM;
    }
    pool_init(&workshop->pool, uv_default_loop(), workshop->scratch);
    planner_init(&workshop->planner, uv_default_loop(), override, PLANNER_IDLE_MS);
    return 0;
}

void workshop_close(struct workshop *workshop)
{
    if (workshop->planner.code_fd >= 0)
        close(workshop->planner.code_fd);
    file_remove_tree(workshop->scratch);
    free(workshop->scratch);
}

void workshop_reject(struct product *product, const struct failure *failure)
{
    product->failed = true;
    product->failure = *failure;
    product->failure.evidence =
        text_sanitize(alloc_string(failure->evidence ? failure->evidence : ""), true);
}

static void on_compiled(void *context, const struct compile_result *result)
{
    struct product *product = context;

    free(product->log);
    product->log = text_sanitize(alloc_string(result->log), true);
    product->code_fd = result->code_fd;
    product->compile_ms = result->elapsed_ms;
    if (result->code_fd < 0)
        workshop_reject(product, &result->failure);
}

static void compile(struct workshop *workshop, const struct recipe *recipe,
                    struct compile_limits limits, struct product *product)
{
    struct failure failure;
    struct error err;

    if (pool_compile(&workshop->pool, recipe, limits, on_compiled, product, &err)) {
        failure_set(&failure, NULL, "%s", err.message);
        workshop_reject(product, &failure);
    }
    uv_run(workshop->pool.loop, UV_RUN_DEFAULT);
}

static void on_answer(struct question *question, const struct ovd_plan *plan,
                      const struct failure *failure)
{
    struct product *product = ((struct step *)question)->product;

    if (plan)
        product->plan = *plan;
    else
        workshop_reject(product, failure);
}

static void build_kernels(struct workshop *workshop, struct product *product)
{
    const struct policy_settings *settings = workshop->settings;
    struct compile_limits limits = {settings->compile_timeout_ms, settings->compile_memory_bytes};
    struct recipe recipe =
        pool_kernel_recipe(workshop->override, &workshop->target, &product->plan);
    struct failure failure;

    if (binary_refuses(workshop->override, workshop->target.sm, settings->allow_ptx, &failure)) {
        workshop_reject(product, &failure);
        return;
    }
    compile(workshop, &recipe, limits, product);
    if (!product->failed && footprint_read(product->code_fd, &product->footprint) &&
        footprint_exceeds(&product->footprint, settings->max_local_bytes, &failure))
        workshop_reject(product, &failure);
}

void workshop_build(struct workshop *workshop, const struct call *call, struct product *product)
{
    struct step step = {
        {.problem = &call->problem, .target = &workshop->target, .answered = on_answer}, product};

    *product = (struct product){.code_fd = -1, .log = alloc_string("")};
    if (workshop->planner.code_fd < 0) {
        compile(workshop, &(struct recipe){workshop->override, .planner = true},
                pool_planner_limits, product);
        workshop->planner.code_fd = product->code_fd;
        product->code_fd = -1;
        product->compile_ms = 0;
    }
    if (!product->failed) {
        planner_ask(&workshop->planner, &step.question);
        uv_run(workshop->pool.loop, UV_RUN_DEFAULT);
    }
    if (!product->failed && !*product->plan.declined)
        build_kernels(workshop, product);
}

void workshop_discard(struct product *product)
{
    if (product->code_fd >= 0)
        close(product->code_fd);
    free((char *)product->failure.evidence);
    free(product->log);
}
