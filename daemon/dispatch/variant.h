/*
 * A variant is a kernel or planner compiled with one set of defines, for one target. This brings
 * its code into memory, from the disk cache or from a compiler.
 */
#pragma once

#include "daemon/children/footprint.h"
#include "daemon/common/digest.h"
#include "daemon/dispatch/backoff.h"
#include "daemon/dispatch/dispatcher.h"

enum variant_state {
    VARIANT_UNSEEN, /* the cache has not been asked */
    VARIANT_LOADING,
    VARIANT_ABSENT,
    VARIANT_COMPILING,
    VARIANT_READY,
};

struct variant;

/* `fault` is NULL unless the compile failed and the override is to blame. */
typedef void variant_compiled(void *context, const struct variant *variant,
                              const struct failure *fault);

struct variant {
    LIST_ENTRY(variant) link;
    struct dispatcher *dispatcher;
    unsigned references;
    char hash[DIGEST_TEXT_BYTES];
    struct compile_recipe recipe;
    enum variant_state state;
    struct shared_fd code; /* this and the footprint are set once it is ready */
    struct footprint footprint;
    uint64_t used_ns; /* when it became ready, or last had a part in a decision */
    struct backoff backoff;
    variant_compiled *compiled; /* while compiling, with its context */
    void *context;
};

/* Finds or makes the variant of a recipe. Each call needs a variant_release, which accepts NULL. */
struct variant *variant_get(struct dispatcher *dispatcher, const struct compile_recipe *recipe);
void variant_release(struct variant *variant);

/* If the variant is VARIANT_UNSEEN, reads it from the cache and then wakes the dispatcher. */
void variant_load(struct variant *variant);

/*
 * If the variant is VARIANT_ABSENT, compiles it and then wakes the dispatcher. True if a compile
 * has started, in which case `compiled` will run. If `compiled` is NULL, every failure only starts
 * a backoff.
 */
bool variant_compile(struct variant *variant, struct compile_limits limits,
                     variant_compiled *compiled, void *context);
