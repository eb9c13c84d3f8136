#include "daemon/dispatch/variant.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/log.h"
#include "daemon/children/descriptors.h"
#include "daemon/children/headers.h"
#include "daemon/store/cache.h"

/* A read or a write of the cache, on another thread. It holds a reference to the variant. */
struct cache_io {
    uv_work_t work;
    struct variant *variant;
    int result;
    struct error error;
};

static void hash_recipe(const struct machine *machine, const struct compile_recipe *recipe,
                        char hash[DIGEST_TEXT_BYTES])
{
    struct digest digest;

    digest_begin(&digest);
    digest_add_text(&digest, recipe->override->hash);
    digest_add_text(&digest, recipe->planner ? "planner" : "kernel");
    digest_add_text(&digest, recipe->sm ? machine->nvrtc.identity : machine->cc.identity);
    if (recipe->sm && recipe->override->uses_system_headers)
        digest_add_text(&digest, machine->nvrtc.headers_identity);
    digest_add(&digest, &recipe->sm, sizeof recipe->sm);
    for (int i = 0; i < PUBLIC_HEADER_COUNT; i++)
        digest_add_text(&digest, public_headers[i].text);
    for (uint32_t i = 0; i < recipe->define_count; i++) {
        digest_add_text(&digest, recipe->defines[i].name);
        digest_add(&digest, &recipe->defines[i].value, sizeof recipe->defines[i].value);
    }
    /* The kernels' names count, because a proof covers only the kernels that its trial launched. */
    for (int i = 0; i < OVD_MAX_LAUNCHES; i++)
        digest_add_text(&digest, recipe->kernels[i]);
    digest_end(&digest, hash);
}

struct variant *variant_get(struct dispatcher *dispatcher, const struct compile_recipe *recipe)
{
    char hash[DIGEST_TEXT_BYTES];
    struct variant *variant;

    hash_recipe(&dispatcher->machine, recipe, hash);
    LIST_FOREACH (variant, &dispatcher->variants, link) {
        if (strcmp(variant->hash, hash) == 0)
            break;
    }
    if (!variant) {
        variant = alloc_zeroed(1, sizeof *variant);
        *variant = (struct variant){.dispatcher = dispatcher, .recipe = *recipe, .code.fd = -1};
        memcpy(variant->hash, hash, sizeof hash);
        LIST_INSERT_HEAD(&dispatcher->variants, variant, link);
    }
    variant->references++;
    return variant;
}

void variant_release(struct variant *variant)
{
    if (!variant || --variant->references)
        return;
    LIST_REMOVE(variant, link);
    dispatcher_close_shared_fd(variant->dispatcher, &variant->code);
    free(variant);
}

/* Loaded code takes a descriptor. If none is spare, evicts old known calls to release theirs. */
static bool make_room(struct variant *variant)
{
    struct descriptor_shares shares = descriptors_shares();
    struct failure failure;

    while (shared_fd_code_count() >= shares.code) {
        if (variant->dispatcher->evict_known_call(variant->dispatcher))
            continue;
        failure_set(&failure, NULL,
                    "an RLIMIT_NOFILE of %u allows %u pieces of compiled code, and all are in use",
                    shares.limit, shares.code);
        backoff_record(&variant->backoff, &failure);
        return false;
    }
    variant->backoff = (struct backoff){0};
    return true;
}

/* Ends a load or a compile. Takes `code_fd`, which is negative if there is no code. */
static void set_code(struct variant *variant, int code_fd)
{
    bool usable =
        code_fd >= 0 && footprint_read(code_fd, &variant->footprint) && make_room(variant);

    variant->state = usable ? VARIANT_READY : VARIANT_ABSENT;
    variant->used_ns = clock_now_ns();
    if (usable)
        variant->code = shared_fd_new(SHARED_FD_CODE, code_fd, 0);
    else if (code_fd >= 0)
        close(code_fd);
    dispatcher_wake(variant->dispatcher);
}

static void start_cache_io(struct variant *variant, uv_work_cb work, uv_after_work_cb after)
{
    struct cache_io *io = alloc_zeroed(1, sizeof *io);

    io->variant = variant;
    variant->references++;
    uv_queue_work(variant->dispatcher->loop, &io->work, work, after);
}

static void end_cache_io(struct cache_io *io)
{
    variant_release(io->variant);
    free(io);
}

static void read_cache(uv_work_t *work)
{
    struct cache_io *io = (struct cache_io *)work;
    const struct variant *variant = io->variant;

    io->result = cache_read(variant->dispatcher->cache_folder, variant->hash, &io->error);
}

static void on_cache_read(uv_work_t *work, int status)
{
    struct cache_io *io = (struct cache_io *)work;
    struct variant *variant = io->variant;

    (void)status;
    if (io->result >= 0)
        variant->dispatcher->counters.cache_hits += !variant->recipe.planner;
    else if (io->result != ERR_NOT_FOUND)
        log_warn("%s: it will be built again", io->error.message);
    set_code(variant, io->result);
    end_cache_io(io);
}

void variant_load(struct variant *variant)
{
    if (variant->state != VARIANT_UNSEEN)
        return;
    variant->state = VARIANT_LOADING;
    start_cache_io(variant, read_cache, on_cache_read);
}

static void write_cache(uv_work_t *work)
{
    struct cache_io *io = (struct cache_io *)work;
    const struct variant *variant = io->variant;

    if (cache_write(variant->dispatcher->cache_folder, variant->hash, variant->code.fd, &io->error))
        error_format(&io->error, ERR_SYSTEM, "compiled code is held in memory only: %s",
                     text_sanitize(io->error.message, false));
}

static void on_cache_written(uv_work_t *work, int status)
{
    struct cache_io *io = (struct cache_io *)work;

    (void)status;
    if (io->error.code)
        log_warn("%s", io->error.message);
    io->variant->dispatcher->cache_problem = io->error;
    io->variant->dispatcher->eviction.due = true;
    dispatcher_wake(io->variant->dispatcher);
    end_cache_io(io);
}

static void back_off(struct variant *variant, const struct failure *failure)
{
    log_warn("%s is held up: %s", variant->recipe.override->name, failure->detail);
    backoff_record(&variant->backoff, failure);
    set_code(variant, -1);
}

static void on_compiled(void *context, const struct compile_result *result)
{
    struct variant *variant = context;
    bool is_blamed = result->code_fd < 0 && result->failure.reason && variant->compiled;

    if (is_blamed) {
        set_code(variant, -1);
    } else if (result->code_fd < 0) {
        back_off(variant, &result->failure);
    } else {
        log_info("compiled %s %s of %s in %" PRIu64 " ms",
                 variant->recipe.planner ? "planner" : "variant", variant->hash,
                 variant->recipe.override->name, result->elapsed_ms);
        variant->backoff = (struct backoff){0};
        set_code(variant, result->code_fd);
        if (variant->state == VARIANT_READY)
            start_cache_io(variant, write_cache, on_cache_written);
    }
    if (variant->compiled)
        variant->compiled(variant->context, variant, is_blamed ? &result->failure : NULL);
    variant_release(variant);
}

bool variant_compile(struct variant *variant, struct compile_limits limits,
                     variant_compiled *compiled, void *context)
{
    struct dispatcher *dispatcher = variant->dispatcher;
    struct failure failure;
    struct error err;

    if (variant->state != VARIANT_ABSENT)
        return false;
    variant->state = VARIANT_COMPILING;
    variant->compiled = compiled;
    variant->context = context;
    if (compiler_pool_submit(&dispatcher->pool, &variant->recipe, limits, on_compiled, variant,
                             &err)) {
        failure_set(&failure, NULL, "%s", err.message);
        back_off(variant, &failure);
        return false;
    }
    variant->references++;
    dispatcher->counters.compiles += !variant->recipe.planner;
    return true;
}
