#include "daemon/dispatch/variant.h"
#include "daemon/dispatch/denials.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/log.h"
#include "daemon/children/descriptors.h"
#include "daemon/children/headers.h"
#include "daemon/dispatch/known_call.h"
#include "daemon/store/cache.h"

/* A read or a write of the cache, on another thread. It holds a reference to the variant. */
struct transfer {
    uv_work_t work;
    struct variant *variant;
    int result;
    struct error error;
};

static void hash_recipe(const struct machine *machine, const struct recipe *recipe,
                        char hash[DIGEST_TEXT_BYTES])
{
    struct digest digest;

    digest_begin(&digest);
    digest_add_text(&digest, recipe->override->hash);
    digest_add_text(&digest, recipe->planner ? "planner" : "kernel");
    digest_add_text(&digest, recipe->sm ? machine->nvrtc.identity : machine->cc.identity);
    digest_add(&digest, &recipe->sm, sizeof recipe->sm);
    for (int i = 0; i < PUBLIC_HEADER_COUNT; i++)
        digest_add_text(&digest, public_headers[i].text);
    for (uint32_t i = 0; i < recipe->define_count; i++) {
        digest_add_text(&digest, recipe->defines[i].name);
        digest_add(&digest, &recipe->defines[i].value, sizeof recipe->defines[i].value);
    }
    /* A proof is of a variant, and says nothing of the kernels that its trial did not launch. */
    for (int i = 0; i < OVD_MAX_LAUNCHES; i++)
        digest_add_text(&digest, recipe->kernels[i]);
    digest_end(&digest, hash);
}

struct variant *variant_get(struct dispatcher *dispatcher, const struct recipe *recipe)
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

/* Code takes a descriptor, so the shapes that were used longest ago give theirs up. */
static bool make_room(struct variant *variant)
{
    struct descriptor_shares shares = descriptors_shares();
    struct failure failure;

    while (shared_fd_code_count() >= shares.code) {
        if (entry_evict_unused(variant->dispatcher))
            continue;
        failure_set(&failure, NULL,
                    "an RLIMIT_NOFILE of %u allows %u pieces of compiled code, and all are in use",
                    shares.limit, shares.code);
        setback_record(&variant->setback, &failure);
        return false;
    }
    variant->setback = (struct setback){0};
    return true;
}

/* `code_fd` is negative if there is no code. */
static void settle(struct variant *variant, int code_fd)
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

static void start_transfer(struct variant *variant, uv_work_cb work, uv_after_work_cb after)
{
    struct transfer *transfer = alloc_zeroed(1, sizeof *transfer);

    transfer->variant = variant;
    variant->references++;
    uv_queue_work(variant->dispatcher->loop, &transfer->work, work, after);
}

static void end_transfer(struct transfer *transfer)
{
    variant_release(transfer->variant);
    free(transfer);
}

static void read_cache(uv_work_t *work)
{
    struct transfer *transfer = (struct transfer *)work;
    const struct variant *variant = transfer->variant;

    transfer->result =
        cache_read(variant->dispatcher->cache_folder, variant->hash, &transfer->error);
}

static void on_cache_read(uv_work_t *work, int status)
{
    struct transfer *transfer = (struct transfer *)work;
    struct variant *variant = transfer->variant;

    (void)status;
    if (transfer->result >= 0)
        variant->dispatcher->counters.cache_hits += !variant->recipe.planner;
    else if (transfer->result != ERR_NOT_FOUND)
        log_warn("%s: it will be built again", transfer->error.message);
    settle(variant, transfer->result);
    end_transfer(transfer);
}

void variant_load(struct variant *variant)
{
    if (variant->state != VARIANT_UNSEEN)
        return;
    variant->state = VARIANT_LOADING;
    start_transfer(variant, read_cache, on_cache_read);
}

static void write_cache(uv_work_t *work)
{
    struct transfer *transfer = (struct transfer *)work;
    const struct variant *variant = transfer->variant;

    if (cache_write(variant->dispatcher->cache_folder, variant->hash, variant->code.fd,
                    &transfer->error))
        error_format(&transfer->error, ERR_SYSTEM, "compiled code is held in memory only: %s",
                     text_sanitize(transfer->error.message, false));
}

static void on_cache_written(uv_work_t *work, int status)
{
    struct transfer *transfer = (struct transfer *)work;

    (void)status;
    if (transfer->error.code)
        log_warn("%s", transfer->error.message);
    transfer->variant->dispatcher->cache_problem = transfer->error;
    eviction_start(transfer->variant->dispatcher);
    end_transfer(transfer);
}

static void compile_failed(struct variant *variant, const struct failure *failure)
{
    if (failure->reason && variant->asker) {
        struct suspect suspect = entry_suspect(variant->asker, variant);
        denials_blame(variant->dispatcher, &suspect, DENY_VARIANT, failure);
    } else {
        log_warn("%s is held up: %s", variant->recipe.override->name, failure->detail);
        setback_record(&variant->setback, failure);
    }
    settle(variant, -1);
}

static void on_compiled(void *context, const struct compile_result *result)
{
    struct variant *variant = context;

    if (result->code_fd < 0) {
        compile_failed(variant, &result->failure);
    } else {
        log_info("compiled %s %s of %s in %" PRIu64 " ms",
                 variant->recipe.planner ? "planner" : "variant", variant->hash,
                 variant->recipe.override->name, result->elapsed_ms);
        variant->setback = (struct setback){0};
        settle(variant, result->code_fd);
        if (variant->state == VARIANT_READY)
            start_transfer(variant, write_cache, on_cache_written);
    }
    entry_release(variant->asker);
    variant_release(variant);
}

void variant_compile(struct variant *variant, struct compile_limits limits, struct entry *asker)
{
    struct dispatcher *dispatcher = variant->dispatcher;
    struct failure failure;
    struct error err;

    if (variant->state != VARIANT_ABSENT)
        return;
    variant->state = VARIANT_COMPILING;
    variant->asker = asker;
    if (pool_compile(&dispatcher->pool, &variant->recipe, limits, on_compiled, variant, &err)) {
        failure_set(&failure, NULL, "%s", err.message);
        compile_failed(variant, &failure);
        return;
    }
    if (asker)
        entry_hold(asker);
    variant->references++;
    dispatcher->counters.compiles += !variant->recipe.planner;
}
