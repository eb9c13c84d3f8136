/* The state behind every decision: overrides, policy, denials, compiled code and known calls. */
#pragma once

#include "base/lru_table.h"
#include "daemon/children/compiler_pool.h"
#include "daemon/children/executor/executor.h"
#include "daemon/children/planner.h"
#include "daemon/denials/archive.h"
#include "daemon/denials/denylist.h"
#include "daemon/denials/faults.h"
#include "daemon/dispatch/audit_schedule.h"
#include "daemon/dispatch/counters.h"
#include "daemon/policy/live_policy.h"

struct dispatcher {
    uv_loop_t *loop;
    struct machine machine;
    struct live_policy *policy;
    struct counters counters;

    struct denylist denylist; /* use denials_now for anything that depends on the time */
    uv_timer_t clock_check;   /* runs while any denial has an end time */
    struct faults faults;
    struct generation generation;
    struct archive archive;

    struct compiler_pool pool; /* the compilers */
    struct executor executors[MACHINE_MAX_DEVICES], trial_executors[MACHINE_MAX_DEVICES];
    LIST_HEAD(, override_planner) planners;
    uint64_t idle_exit_ms;
    unsigned buffer_count; /* of all clients */

    struct store *proofs;
    uint64_t proof_serial;                  /* changes whenever a proof is added or removed */
    TAILQ_HEAD(, queued_trial) trial_queue; /* oldest first */
    unsigned on_trial;                      /* the trials that are running or waiting to */

    struct guard_turns {
        TAILQ_HEAD(, guard_turn) all; /* oldest first */
        unsigned class_count;         /* their share of on_trial */
        uv_timer_t timer;             /* for the first of them to lapse */
    } guard_turns;
    bool guard_went_last[MACHINE_MAX_DEVICES];  /* the device's latest trial was a guard's */
    TAILQ_HEAD(, guard_backoff) guard_backoffs; /* oldest first */
    struct guard_index guard_proofs;            /* see guard_proofs_index */
    bool has_guard_proofs_index;

    struct audit_schedule audits;

    LIST_HEAD(, variant) variants;
    char *cache_folder;
    struct error cache_problem; /* why the last write to the cache failed, if it did */
    struct eviction {
        uint64_t limit_bytes;
        uint64_t cache_bytes; /* the cache's size after the last trim */
        bool due;             /* the cache may have grown since the last trim began */
        bool running;
    } eviction;

    struct lru_table known_calls;        /* those in use are pinned */
    LIST_HEAD(, known_call) in_progress; /* those that are being planned, compiled or tried */
    size_t in_progress_count;

    /* Set by scheduler_start, so that the lower files of this folder can call the higher ones. */
    uv_idle_t wake;
    uv_idle_cb on_wake;
    bool (*evict_known_call)(struct dispatcher *dispatcher); /* false if all are in use */

    /* Set by the owner. Runs after each wake, to let waiting requests look again. */
    void (*woken)(struct dispatcher *dispatcher);
};

/*
 * Call this after any change that background work or a waiting request may depend on. The scheduler
 * then runs once, on the next turn of the loop.
 */
void dispatcher_wake(struct dispatcher *dispatcher);

/* The registry is valid until control returns to the loop. Its overrides are never freed. */
const struct registry *dispatcher_registry(const struct dispatcher *dispatcher);

/* Where a call comes from, as the policy matches it. The result points into the device. */
struct origin dispatcher_origin(const struct dispatcher *dispatcher, const struct device *device,
                                uid_t user);

/* Revokes a shared descriptor from every executor, and closes it. */
void dispatcher_close_shared_fd(struct dispatcher *dispatcher, struct shared_fd *shared);
