/*
 * The policy in force, and the overrides that it speaks of. Each read of the file also scans the
 * overrides' folders. Both are adopted together, or else the last good pair stays. An override
 * that no longer loads keeps its last good version, and the rest is adopted around it.
 */
#pragma once

#include <uv.h>

#include "daemon/policy/policy.h"

struct live_policy;

/* Every pointer is valid until control returns to the loop, and an override until closing. */
struct live_policy_state {
    const struct policy *policy;
    const struct registry *registry;
    const char *text;  /* that `policy` was read from */
    const char *path;  /* absolute; NULL while the shipped policy applies */
    const char *error; /* why the file, or an edit to an override, is not in force; or NULL */
    int64_t loaded;    /* seconds since 1970 */
    uint64_t serial;   /* changes whenever `policy` or `registry` does */
};

/*
 * Reads the file now, and fails if it is invalid, or missing and `required`. With no file, the
 * shipped policy applies until one appears. Later reads happen off the loop, and nothing polls.
 * The folders must all be readable now; one that goes later counts as empty. They are copied.
 */
int live_policy_open(uv_loop_t *loop, const char *path, bool required,
                     const struct registry_folders *folders, struct live_policy **live,
                     struct error *err);

/* Accepts NULL. Memory is released once the loop has run. */
void live_policy_close(struct live_policy *live);

const struct live_policy_state *live_policy_state(const struct live_policy *live);

/* `changed` runs as soon as the state's serial has changed, and before any reload's `done`. */
void live_policy_observe(struct live_policy *live, void (*changed)(void *context), void *context);

/*
 * Reads the file again, starting after this call. `done`, which may be NULL, then runs exactly
 * once, never before this returns, and finds the result in the state. Closing runs it early.
 */
void live_policy_reload(struct live_policy *live, void (*done)(void *context), void *context);
