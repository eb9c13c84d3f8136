/* Plans and compiles one override without a daemon, under the daemon's watchdogs. Calls block. */
#pragma once

#include "daemon/compiler/pool.h"
#include "daemon/planner/planner.h"
#include "kernels/call.h"

struct workshop {
    const struct override *override;
    struct ovd_target target;
    char *scratch;
    struct pool pool;
    struct planner planner;
};

struct product {
    struct ovd_plan plan;
    int code_fd; /* -1 if the plan declined, or something failed */
    bool failed;
    struct failure failure;
    char *log; /* never NULL */
    uint64_t compile_ms;
};

int workshop_open(struct workshop *workshop, const struct override *override,
                  struct ovd_target target, struct error *err);
void workshop_close(struct workshop *workshop);

/* The caller must workshop_discard the product. */
void workshop_build(struct workshop *workshop, const struct call *call, struct product *product);
void workshop_discard(struct product *product);
