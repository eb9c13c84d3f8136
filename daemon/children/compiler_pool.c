#include "daemon/children/compiler_pool.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "base/units.h"
#include "daemon/children/child.h"
#include "daemon/children/scratch.h"
#include "proto/reason.h"

#define MIN_WIDTH 2
#define MAX_WIDTH 4

const struct compile_limits compile_limits_for_planners = {30000, UINT64_C(2) << 30};

struct compile {
    TAILQ_ENTRY(compile) link;
    struct compiler_pool *pool;
    struct compile_recipe recipe;
    struct compile_limits limits;
    void (*done)(void *context, const struct compile_result *result);
    void *context;
    struct child *child;
    char *folder;
    uint64_t started_ns;
    uv_work_t cleanup;
};

struct compile_recipe compile_recipe_for_plan(const struct override *override,
                                              const struct ovd_target *target,
                                              const struct ovd_plan *plan)
{
    struct compile_recipe recipe = {override, .sm = target->sm, .define_count = plan->define_count};

    for (uint32_t i = 0; i < plan->define_count; i++) {
        text_copy(recipe.defines[i].name, sizeof recipe.defines[i].name, plan->defines[i].name);
        recipe.defines[i].value = plan->defines[i].value;
    }
    for (uint32_t i = 0; i < plan->launch_count; i++)
        text_copy(recipe.kernels[i], sizeof recipe.kernels[i], plan->launches[i].kernel);
    return recipe;
}

void compiler_pool_init(struct compiler_pool *pool, uv_loop_t *loop, const char *scratch)
{
    unsigned half = uv_available_parallelism() / 2;

    *pool = (struct compiler_pool){.loop = loop, .scratch = scratch};
    pool->width = half < MIN_WIDTH ? MIN_WIDTH : half > MAX_WIDTH ? MAX_WIDTH : half;
    TAILQ_INIT(&pool->queue);
}

/* Reports the result. Later calls for the same compile do nothing. */
static void finish(struct compile *compile, struct compile_result *result)
{
    if (!compile->done)
        return;
    if (compile->recipe.planner && result->failure.reason) {
        struct failure cause = result->failure;
        failure_set(&result->failure, REASON_PLANNER_FAULT, "the planner does not build: %s",
                    cause.detail);
        result->failure.timeout = cause.timeout;
    }
    result->failure.evidence = result->log;
    result->elapsed_ms = (clock_now_ns() - compile->started_ns) / NS_PER_MS;
    compile->done(compile->context, result);
    compile->done = NULL;
}

static void on_reply(void *owner, const Ovd__ChildReply *reply, int fd)
{
    struct compile *compile = owner;
    struct compile_result result = {.code_fd = -1, .log = reply->log};

    child_kill(compile->child);
    if (reply->verdict == OVD__CHILD_VERDICT__CHILD_DONE) {
        result.code_fd = fd;
        failure_set(&result.failure, NULL, "the compiler sent no code");
    } else {
        const char *reason =
            reply->verdict == OVD__CHILD_VERDICT__CHILD_FAULT         ? REASON_COMPILE_ERROR
            : reply->verdict == OVD__CHILD_VERDICT__CHILD_OVER_MEMORY ? REASON_COMPILE_MEMORY
                                                                      : NULL;
        failure_set(&result.failure, reason, "%s", reply->error->message);
        if (fd >= 0)
            close(fd);
    }
    finish(compile, &result);
}

static void on_overdue(void *owner)
{
    struct compile *compile = owner;
    struct compile_result result = {.code_fd = -1, .log = ""};
    char text[UNITS_TEXT_BYTES];

    child_kill(compile->child);
    failure_set(&result.failure, REASON_COMPILE_TIMEOUT, "the compile was still running after %s",
                units_format_duration(compile->limits.timeout_ms, text));
    result.failure.timeout = true;
    finish(compile, &result);
}

static void remove_folder(uv_work_t *work)
{
    file_remove_tree(((struct compile *)work->data)->folder);
}

static void release(struct compile *compile)
{
    free(compile->folder);
    free(compile);
}

static void on_folder_removed(uv_work_t *work, int status)
{
    (void)status;
    release(work->data);
}

static void start_queued(struct compiler_pool *pool);

static void on_ended(void *owner, const struct child_end *end)
{
    struct compile *compile = owner;
    struct compile_result result = {.code_fd = -1, .log = ""};
    struct compiler_pool *pool = compile->pool;

    /* NVRTC runs inside the child, so a source can crash it. For C, the child only starts cc. */
    failure_set(&result.failure, !end->outside && compile->recipe.sm ? REASON_COMPILE_ERROR : NULL,
                "the compiler %s", end->how);
    finish(compile, &result);
    pool->running -= !compile->recipe.planner;
    compile->cleanup.data = compile;
    uv_queue_work(pool->loop, &compile->cleanup, remove_folder, on_folder_removed);
    start_queued(pool);
}

static void send_job(const struct compile *compile)
{
    const struct compile_recipe *recipe = &compile->recipe;
    const struct override *override = recipe->override;
    Ovd__ChildRequest request = OVD__CHILD_REQUEST__INIT;
    Ovd__Compile job = OVD__COMPILE__INIT;
    Ovd__SourceFile files[OVERRIDE_MAX_FILES], *file_list[OVERRIDE_MAX_FILES];
    char defines[OVD_MAX_DEFINES][64], *define_list[OVD_MAX_DEFINES], *kernels[OVD_MAX_LAUNCHES];

    for (size_t i = 0; i < override->file_count; i++) {
        file_list[i] = &files[i];
        ovd__source_file__init(&files[i]);
        files[i].name = override->files[i].name;
        files[i].data =
            (ProtobufCBinaryData){override->files[i].size, (uint8_t *) override->files[i].data};
    }
    for (uint32_t i = 0; i < recipe->define_count; i++) {
        define_list[i] = defines[i];
        snprintf(defines[i], sizeof defines[i], "-D%s=%" PRId64, recipe->defines[i].name,
                 recipe->defines[i].value);
    }
    for (; job.n_kernels < OVD_MAX_LAUNCHES && *recipe->kernels[job.n_kernels]; job.n_kernels++)
        kernels[job.n_kernels] = (char *)recipe->kernels[job.n_kernels];
    job.kernels = kernels;
    job.system_headers = override->uses_system_headers;
    job.files = file_list;
    job.n_files = override->file_count;
    job.source = recipe->planner ? override->planner : override->source;
    job.defines = define_list;
    job.n_defines = recipe->define_count;
    job.sm = recipe->sm;
    job.prebuilt = override->binary && !recipe->planner;
    job.memory_bytes = compile->limits.memory_bytes;
    /* The copy must not make a compile time out. The project's own tests delay shipped kernels. */
    job.delayed_copy_ms = override->shipped ? 0 : compile->limits.timeout_ms / 3;
    job.folder = compile->folder;
    request.body_case = OVD__CHILD_REQUEST__BODY_COMPILE;
    request.compile = &job;
    child_send(compile->child, &request, -1);
}

static int start(struct compile *compile, struct error *err)
{
    static const struct child_events EVENTS = {on_reply, on_overdue, on_ended};
    struct compiler_pool *pool = compile->pool;

    compile->started_ns = clock_now_ns();
    int rc = child_start(pool->loop, "compiler", &EVENTS, compile, &compile->child, err);
    if (rc)
        return rc;
    pool->running += !compile->recipe.planner;
    compile->folder = scratch_path(pool->scratch, compile->started_ns);
    send_job(compile);
    child_set_deadline(compile->child, compile->limits.timeout_ms);
    return 0;
}

static void start_queued(struct compiler_pool *pool)
{
    struct compile *compile;
    struct error err;

    while (pool->running < pool->width && (compile = TAILQ_FIRST(&pool->queue))) {
        TAILQ_REMOVE(&pool->queue, compile, link);
        pool->queued--;
        if (start(compile, &err)) {
            struct compile_result result = {.code_fd = -1, .log = ""};
            failure_set(&result.failure, NULL, "%s", err.message);
            finish(compile, &result);
            release(compile);
        }
    }
}

int compiler_pool_submit(struct compiler_pool *pool, const struct compile_recipe *recipe,
                         struct compile_limits limits,
                         void (*done)(void *context, const struct compile_result *result),
                         void *context, struct error *err)
{
    /* Planners go outside the pool, so that kernels which take forever cannot hold them up. */
    bool at_once = recipe->planner || pool->running < pool->width;

    if (!at_once && pool->queued == COMPILER_POOL_MAX_QUEUED)
        return error_set(err, ERR_LIMIT, "%d compiles are waiting already",
                         COMPILER_POOL_MAX_QUEUED);

    struct compile *compile = alloc_zeroed(1, sizeof *compile);
    *compile = (struct compile){
        .pool = pool, .recipe = *recipe, .limits = limits, .done = done, .context = context};
    if (!at_once) {
        TAILQ_INSERT_TAIL(&pool->queue, compile, link);
        pool->queued++;
        return 0;
    }

    int rc = start(compile, err);
    if (rc)
        release(compile);
    return rc;
}
