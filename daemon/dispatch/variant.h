/* One compiled form of a kernel or planner, on its way from the cache or the compiler to memory. */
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

struct variant {
    LIST_ENTRY(variant) link;
    struct dispatcher *dispatcher;
    unsigned references;
    char hash[DIGEST_TEXT_BYTES];
    struct recipe recipe;
    enum variant_state state;
    struct shared_fd code; /* once ready, like the next */
    struct footprint footprint;
    uint64_t used_ns; /* when it became ready, or last had a part in a decision */
    struct setback setback;
    /* While compiling: the request to name in a denial. NULL means deny nothing. */
    struct entry *asker;
};

/* Finds or makes it. Each call needs a variant_release. */
struct variant *variant_get(struct dispatcher *dispatcher, const struct recipe *recipe);
void variant_release(struct variant *variant);

/* Each does nothing unless the state is right for it, and wakes the dispatcher when done. */
void variant_load(struct variant *variant);
void variant_compile(struct variant *variant, struct compile_limits limits, struct entry *asker);
