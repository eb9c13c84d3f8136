/* Plans and compiles one override without a daemon, under the daemon's watchdogs. Calls block. */
#pragma once

#include "daemon/children/compiler_pool.h"
#include "daemon/children/footprint.h"
#include "daemon/children/planner.h"
#include "daemon/policy/policy.h"

struct workshop {
    const struct override *override;
    struct ovd_target target;
    const struct policy_settings *settings; /* the built-in ones, until its owner sets others */
    char *scratch;
    struct pool pool;
    struct planner planner;
};

struct product {
    struct ovd_plan plan;
    int code_fd; /* -1 unless it compiled */
    struct footprint footprint;
    bool failed;
    struct failure failure; /* it owns its evidence */
    char *log;              /* never NULL */
    uint64_t compile_ms;
};

int workshop_open(struct workshop *workshop, const struct override *override,
                  struct ovd_target target, struct error *err);
void workshop_close(struct workshop *workshop);

/* The caller must workshop_discard the product. */
void workshop_build(struct workshop *workshop, const struct call *call, struct product *product);
void workshop_discard(struct product *product);

/* For a product that has not failed yet. It copies the failure. */
void workshop_reject(struct product *product, const struct failure *failure);
