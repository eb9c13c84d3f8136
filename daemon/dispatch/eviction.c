#include "daemon/dispatch/eviction.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "daemon/dispatch/variant.h"
#include "daemon/store/cache.h"

#define NS_PER_S (1000 * NS_PER_MS)

struct trim {
    uv_work_t work;
    struct dispatcher *dispatcher;
    uint64_t left_bytes;
    unsigned removed;
    /* Code in memory is used without its file, so the trim first sets the files' times. */
    struct use {
        char hash[DIGEST_TEXT_BYTES];
        struct timespec time;
    } * uses;
    size_t use_count;
};

static void trim_cache(uv_work_t *work)
{
    struct trim *trim = (struct trim *)work;
    const char *folder = trim->dispatcher->cache_folder;

    for (size_t i = 0; i < trim->use_count; i++)
        cache_touch(folder, trim->uses[i].hash, trim->uses[i].time);
    trim->left_bytes = cache_trim(folder, trim->dispatcher->eviction.limit_bytes, &trim->removed);
}

static void on_trimmed(uv_work_t *work, int status)
{
    struct trim *trim = (struct trim *)work;
    struct dispatcher *dispatcher = trim->dispatcher;

    (void)status;
    dispatcher->counters.cache_evictions += trim->removed;
    dispatcher->eviction.cache_bytes = trim->left_bytes;
    dispatcher->eviction.running = false;
    free(trim->uses);
    free(trim);
    eviction_advance(dispatcher);
}

static void list_uses(struct trim *trim)
{
    const struct variant *variant;
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t boot_ns = (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec - clock_now_ns();
    LIST_FOREACH (variant, &trim->dispatcher->variants, link) {
        if (variant->state != VARIANT_READY)
            continue;
        trim->uses = alloc_resize(trim->uses, trim->use_count + 1, sizeof *trim->uses);

        struct use *use = &trim->uses[trim->use_count++];
        uint64_t used_ns = boot_ns + variant->used_ns;
        memcpy(use->hash, variant->hash, sizeof use->hash);
        use->time = (struct timespec){(time_t)(used_ns / NS_PER_S), (long)(used_ns % NS_PER_S)};
    }
}

void eviction_advance(struct dispatcher *dispatcher)
{
    struct eviction *eviction = &dispatcher->eviction;

    if (!eviction->due || eviction->running)
        return;

    struct trim *trim = alloc_zeroed(1, sizeof *trim);
    trim->dispatcher = dispatcher;
    list_uses(trim);
    eviction->due = false;
    eviction->running = true;
    uv_queue_work(dispatcher->loop, &trim->work, trim_cache, on_trimmed);
}
