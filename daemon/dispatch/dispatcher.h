/* The state behind every decision: overrides, policy, verdicts, compiled code and known shapes. */
#pragma once

#include "daemon/children/compiler_pool.h"
#include "daemon/children/executor/executor.h"
#include "daemon/children/planner.h"
#include "daemon/denials/archive.h"
#include "daemon/denials/denylist.h"
#include "daemon/denials/faults.h"
#include "daemon/dispatch/counters.h"
#include "daemon/dispatch/eviction.h"
#include "daemon/policy/live.h"

#define DISPATCH_BUCKETS 1024

/* An override's planner: its code, and the process that runs it. */
struct planning {
    LIST_ENTRY(planning) link;
    struct variant *code;
    struct planner planner;
};

struct dispatcher {
    uv_loop_t *loop;
    struct machine machine;
    struct live_policy *policy;
    struct denylist denylist; /* see denials.h */
    uv_timer_t clock_check;
    struct faults faults;
    struct generation generation;
    struct archive archive;
    struct pool pool;
    struct executor executors[MACHINE_MAX_DEVICES], trial_executors[MACHINE_MAX_DEVICES];
    LIST_HEAD(, planning) plannings;
    uint64_t idle_exit_ms;
    struct counters counters;

    struct store *proofs;
    uint64_t proof_serial;          /* changes whenever a proof comes or goes */
    TAILQ_HEAD(, proving) provings; /* oldest first */
    unsigned on_trial;              /* those that are running or waiting to */

    char *cache_folder;
    struct error cache_problem; /* the last write's */
    struct eviction eviction;
    LIST_HEAD(, variant) variants;

    LIST_HEAD(, entry) buckets[DISPATCH_BUCKETS];
    TAILQ_HEAD(, entry) unused; /* least recently used first */
    size_t unused_count;
    LIST_HEAD(, entry) pursued;
    size_t pursued_count;

    /* Runs soon after anything has happened that a waiting request may care about. */
    uv_idle_t wake;
    void (*woken)(struct dispatcher *dispatcher);
};

/* The loop, machine, policy, stores and `woken` must be set. `scratch` must outlive it. */
void dispatcher_init(struct dispatcher *dispatcher, const char *scratch,
                     const struct executor_settings *settings);

void dispatcher_wake(struct dispatcher *dispatcher);

/* Lasts until control returns to the loop. The overrides in it last for good. */
const struct registry *dispatcher_registry(const struct dispatcher *dispatcher);

/* Borrows from the device. */
struct origin dispatcher_origin(const struct dispatcher *dispatcher, const struct device *device,
                                uid_t user);

/* Made on first use, and never freed. */
struct planning *dispatcher_planning(struct dispatcher *dispatcher,
                                     const struct override *override);

/* Takes a loan back from every executor, and closes its descriptor. */
void dispatcher_close_shared_fd(struct dispatcher *dispatcher, struct shared_fd *loan);
