/*
 * The policy and the overrides that are in force, reloaded when the policy's file changes.
 *
 * Each reload reads the file and scans the overrides' folders. The two results are adopted
 * together, or else the last good pair stays. An override that fails to load keeps its last good
 * version, and does not hold up the rest.
 */
#pragma once

#include <uv.h>

#include "daemon/policy/policy.h"

struct live_policy;

/*
 * The pointers are valid until control returns to the loop. The overrides themselves stay valid
 * until live_policy_close.
 */
struct live_policy_state {
    const struct policy *policy;
    const struct registry *registry;
    const char *text;  /* the text that `policy` was parsed from */
    const char *path;  /* absolute; NULL while the shipped policy applies */
    const char *error; /* why the file, or an edit to an override, is not in force; or NULL */
    int64_t loaded;    /* seconds since 1970 */
    uint64_t serial;   /* changes whenever `policy` or `registry` does */
};

/*
 * Reads the file at once. Fails if it is invalid, or if it is missing and `required`. With no file,
 * the shipped policy applies until one appears. Later reads run on a worker thread, prompted by
 * inotify.
 *
 * `folders` is copied. Each folder must be readable at this call; one that disappears later counts
 * as empty.
 */
int live_policy_open(uv_loop_t *loop, const char *path, bool required,
                     const struct registry_folders *folders, struct live_policy **live,
                     struct error *err);

/* Accepts NULL. Memory is released once the loop has run. */
void live_policy_close(struct live_policy *live);

const struct live_policy_state *live_policy_state(const struct live_policy *live);

/* `changed` runs each time the state's serial changes, before the `done` of any reload. */
void live_policy_observe(struct live_policy *live, void (*changed)(void *context), void *context);

/*
 * Requests a read of the file that starts after this call. `done`, which may be NULL, runs exactly
 * once, after this returns, and finds the result in the state. live_policy_close runs it early.
 */
void live_policy_reload(struct live_policy *live, void (*done)(void *context), void *context);
